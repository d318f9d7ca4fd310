import io
import re

import pytest

from headrace import chunked
from headrace.chunked.protos import ChunkMetadata
from headrace.chunked.riegeli.writer import RiegeliWriter
from headrace.errors import DamagedFile, HeadraceError
from tests.chunked.samples import Everything, canonical, random_message
from tests.docs import examples

MIB = 2**20


def cpb(chunks, metadata):
    """Each chunk is in a group of its own."""
    file = io.BytesIO()
    writer = RiegeliWriter(file)
    for chunk in chunks:
        metadata.chunks.add(offset=writer.write(chunk))
        writer.flush()
    writer.write(metadata.SerializeToString())
    writer.flush()
    return file.getvalue()


@pytest.fixture
def small():
    chunks, description = chunked.split(
        Everything(text="t" * 20, child={"blob": b"b" * 20}, packed=[1]), max_size=9
    )
    return cpb(chunks, ChunkMetadata(message=description))


def test_the_public_names():
    assert set(chunked.__all__) == {
        "merge",
        "read",
        "read_partial",
        "read_from_bytes",
        "split",
        "write",
        "produce",
    }


@pytest.mark.parametrize("max_size", [30, 2000])
def test_random_messages_come_back_equal(max_size, tmp_path):
    for seed in range(15):
        message = random_message(Everything, seed)
        chunked.write(tmp_path / "v1.0", message, max_size=max_size)
        assert canonical(chunked.read(tmp_path / "v1.0", Everything())) == canonical(message)


def test_a_message_that_fits_replaces_a_chunked_one_with_a_plain_file(tmp_path):
    assert chunked.write(tmp_path / "m", Everything(text="old"), max_size=2) == tmp_path / "m.cpb"
    assert chunked.write(str(tmp_path / "m"), Everything(text="new")) == tmp_path / "m.pb"
    assert [path.name for path in tmp_path.iterdir()] == ["m.pb"]
    assert (tmp_path / "m.pb").read_bytes() == Everything(text="new").SerializeToString()


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    chunked.write(tmp_path / "m", Everything(text="old"), max_size=2)
    monkeypatch.setattr(RiegeliWriter, "flush", disk_full)
    with pytest.raises(OSError, match="No space"):
        chunked.write(tmp_path / "m", Everything(text="new"), max_size=2)
    assert [path.name for path in tmp_path.iterdir()] == ["m.cpb"]
    assert chunked.read(tmp_path / "m", Everything()).text == "old"


def test_missing_and_plain_files_are_named(tmp_path):
    with pytest.raises(HeadraceError, match=r"neither .*m\.cpb nor .*m\.pb exists"):
        chunked.read(tmp_path / "m", Everything())
    (tmp_path / "m.pb").write_bytes(b"\x0a\x05")
    with pytest.raises(HeadraceError, match=r"m\.pb is not a valid Everything"):
        chunked.read(tmp_path / "m", Everything())
    with pytest.raises(HeadraceError, match=r"only a \.cpb file can be read in part"):
        chunked.read_partial(tmp_path / "m", ChunkMetadata(), Everything())
    with pytest.raises(DamagedFile, match="lacks the Riegeli signature"):
        chunked.read_from_bytes(b"\x0a\x05", Everything())


def test_stored_entries_apply_in_path_order():
    def element(index, chunk):
        return {"field_tag": [{"field": 4}, {"index": index}], "message": {"chunk_index": chunk}}

    listed = [element(1, 2), element(1, 1), {"message": {"chunk_index": 0}}]
    data = cpb([b"\x22\x01a", b"replaced", b"b"], ChunkMetadata(message={"chunked_fields": listed}))
    assert chunked.read_from_bytes(data, Everything()) == Everything(texts=["a", "b"])


@pytest.mark.parametrize("version", [{"join_version": 1}, {"bad_consumers": [0]}])
def test_a_newer_version_is_refused(version):
    with pytest.raises(HeadraceError, match="need a newer reader"):
        chunked.read_from_bytes(cpb([b""], ChunkMetadata(version=version)), Everything())


def test_read_partial_reads_only_the_chunks_it_needs(tmp_path):
    path = chunked.write(tmp_path / "m", Everything(text="t" * 2 * MIB, blob=b"b" * 2 * MIB), max_size=MIB)
    path.write_bytes(path.read_bytes().replace(b"tttt", b"oops", 1))
    pruned = []

    def drop_text(metadata):
        del metadata.message.chunked_fields[0]
        pruned.append(metadata)

    assert chunked.read_partial(tmp_path / "m", drop_text, Everything()) == Everything(blob=b"b" * 2 * MIB)
    assert chunked.read_partial(tmp_path / "m", pruned[0], Everything()) == Everything(blob=b"b" * 2 * MIB)
    with pytest.raises(DamagedFile, match=r"m\.cpb is damaged: the group at byte 64 fails its hash"):
        chunked.read(tmp_path / "m", Everything())


def test_every_truncation_is_named(small):
    for size in range(len(small)):
        with pytest.raises(DamagedFile, match="is cut short"):
            chunked.read_from_bytes(small[:size], Everything())


def test_every_damaged_byte_is_named(small):
    for at in range(len(small)):
        with pytest.raises(DamagedFile, match=r"is damaged: the group at byte \d+|signature"):
            chunked.read_from_bytes(small[:at] + bytes([small[at] ^ 1]) + small[at + 1 :], Everything())


def test_a_damaged_block_header_is_named(tmp_path):
    data = bytearray(chunked.write(tmp_path / "m", Everything(blob=b"b" * 70_000), max_size=9).read_bytes())
    data[2**16 + 9] ^= 1
    with pytest.raises(DamagedFile, match="wrong block header at byte 65,536"):
        chunked.read_from_bytes(data, Everything())


def test_the_manuals_file_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples("docs/chunked.md", "python"):
        if not re.search(r"\bproducer\b", example):
            exec(example, names)
    assert (tmp_path / "clip.cpb").exists()
    assert names["whole"] == names["again"] == names["clip"]
    assert set(names["part"].features.feature) == {"label"}
