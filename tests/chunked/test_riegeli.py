import gzip
import io
from pathlib import Path

import pytest

from headrace.chunked.riegeli import layout
from headrace.chunked.riegeli.highway import highway_hash
from headrace.chunked.riegeli.reader import RiegeliReader
from headrace.chunked.riegeli.writer import RiegeliWriter
from headrace.errors import DamagedFile

pytestmark = pytest.mark.kernels

HASHES = {
    0: 0x72C3B1E9C0139FE1,
    1: 0x2CD57BC47907559D,
    3: 0x3BBB8DA470C80319,
    4: 0x4D9E82979AB17CE7,
    15: 0x3402CB26FB217163,
    16: 0x3E13BE3A4140F4A7,
    17: 0xA7084C614077EACA,
    31: 0x4D262A709C34AE7D,
    32: 0xB73F6DF550F9DCE4,
    33: 0xEC2F920014EAA741,
    64: 0xE34B1E100F1322AF,
    100: 0xE809487465A44F74,
}


def sample(name):
    data = gzip.decompress((Path(__file__).parent / "data" / f"{name}.riegeli.gz").read_bytes())
    return RiegeliReader(io.BytesIO(data), name)


def positions(reader):
    return [group.begin + index for group in reader._groups for index in range(group.header.record_count)]


@pytest.mark.parametrize("size", HASHES)
def test_hash(size):
    assert highway_hash(bytes(range(size))) == HASHES[size]


@pytest.mark.parametrize("compression", ["uncompressed", "brotli", "zstd", "snappy"])
def test_reads_what_the_cpp_library_wrote(compression):
    reader = sample(compression)
    assert [reader.at(at) for at in positions(reader)[:20]] == [bytes([i]) * (i * i) for i in range(20)]


def test_a_group_with_more_records_than_bytes_is_padded():
    reader = sample("padded")
    assert [reader.at(at) for at in positions(reader)[69_999:70_001]] == [b"", b"after"]


def test_transposed_groups_are_refused():
    with pytest.raises(DamagedFile, match="the group at byte 64 is transposed"):
        sample("transposed").at(64)


def test_a_group_may_end_anywhere_around_a_block_boundary():
    for size in range(layout.BLOCK_BYTES - 160, layout.BLOCK_BYTES - 60):
        file, records = io.BytesIO(), [b"a" * size, b"b" * 30, b"", b"c" * 140_000]
        writer, written = RiegeliWriter(file), []
        for record in records:
            written.append(writer.write(record))
            writer.flush()
        reader = RiegeliReader(file, "file")
        assert [reader.at(at) for at in written] == records
