import queue
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.errors import DamagedFile, HeadraceError
from headrace.shards.tfrecord import compression as compression_module
from headrace.shards.tfrecord import scan
from headrace.shards.tfrecord.record_reader import RecordReader
from tests.shards.tfrecord.files import PACK, framed, numbered, write


@pytest.fixture(autouse=True)
def in_folder_with_small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compression_module, "PIECE_BYTES", 50)
    monkeypatch.setattr(scan, "PIECE_BYTES", 50)


@pytest.fixture
def files(tmp_path):
    for name, count in {"a": 3, "e": 0, "b": 2}.items():
        write(tmp_path / name, numbered(name, count))
    return ["a", "e", "b"]


def counters(reader):
    return reader.num_records_produced(), reader.num_work_units_completed()


def rest(reader):
    steps = []
    try:
        while True:
            steps.append((*reader.read(), *counters(reader)))
    except EOFError:
        return [*steps, counters(reader)]


def queue_of(*names):
    waiting = queue.Queue()
    for name in names:
        waiting.put(name)
    return waiting


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def test_keys_and_counters(files):
    assert rest(RecordReader(files)) == [
        ("a:0", b"a0", 1, 0),
        ("a:18", b"a1", 2, 0),
        ("a:36", b"a2", 3, 0),
        ("b:0", b"b0", 4, 2),
        ("b:18", b"b1", 5, 2),
        (5, 3),
    ]


@pytest.mark.parametrize("compression", PACK)
def test_a_restored_reader_goes_on_from_any_place(tmp_path, compression):
    names = [write(tmp_path / f"f{count}", numbered("r", count), compression) for count in (12, 0, 5)]
    whole = rest(RecordReader(names, compression_type=compression))
    reader = RecordReader(names, compression_type=compression)
    for done in range(len(whole)):
        restored = RecordReader(names, compression_type=compression)
        restored.restore_state(state := reader.serialize_state())
        assert restored.serialize_state() == state
        assert rest(restored) == whole[done:]
        if done < 17:
            reader.read()


def test_a_state_fits_a_list_that_has_grown(files):
    reader, longer = RecordReader(["a"]), RecordReader(files)
    rest(reader)
    longer.restore_state(reader.serialize_state())
    assert longer.read() == ("b:0", b"b0")


def test_a_state_written_by_the_first_release_is_read(files):
    reader = RecordReader(files)
    reader.restore_state(
        sealed(
            b'{"version":1,"compression":"none","produced":2,"completed":0,'
            b'"progress":{"taken":1,"names_crc":%d},"place":{"name":"YQ==","last_offset":18,"last_crc":%d}}'
            % (zlib.crc32(b"a"), zlib.crc32(b"a1"))
        )
    )
    assert rest(reader)[0] == ("a:36", b"a2", 3, 0)


def test_a_bad_state_leaves_the_reader_as_it_was(files, tmp_path):
    def state_after_two(names, **options):
        reader = RecordReader(names, **options)
        reader.read_up_to(2)
        return reader.serialize_state()

    for name in ("gone", "replaced", "shorter", "reframed"):
        write(tmp_path / name, numbered("x", 3))
    write(tmp_path / "packed", numbered("x", 3), "gzip")
    good = state_after_two(files)
    bad_states = [
        ("not bytes", good.decode("latin-1")),
        ("damaged", good[:-1]),
        ("damaged", good.replace(b'"produced":2', b'"produced":3')),
        ("damaged", b""),
        ("did not come from", sealed(b"[]")),
        ("upgrade", sealed(b'{"version":2}')),
        ("compression gzip", state_after_two(["packed"], compression_type="GZIP")),
        ("does not begin", state_after_two(["b", "a"])),
        ("of a queue", state_after_two(queue_of("a"))),
        ("cannot read gone", state_after_two(["gone"])),
        *((f"{name} has changed", state_after_two([name])) for name in ("replaced", "shorter", "reframed")),
    ]
    (tmp_path / "gone").unlink()
    write(tmp_path / "replaced", numbered("y", 3))
    write(tmp_path / "shorter", numbered("x", 1))
    write(tmp_path / "reframed", numbered("longer", 3))
    reader = RecordReader(files)
    reader.read()
    for message, state in bad_states:
        with pytest.raises(ValueError, match=message) as raised:
            reader.restore_state(state)
        assert isinstance(raised.value, HeadraceError)
    assert rest(reader) == rest(RecordReader(files))[1:]


def test_a_queue_is_awaited_and_shared_until_none(files):
    names = queue.SimpleQueue()
    with ThreadPoolExecutor(2) as pool:
        reading = [pool.submit(rest, RecordReader(names)) for _ in range(2)]
        for name in [*files, None]:
            names.put(name)
        values = [step[1] for future in reading for step in future.result(60)[:-1]]
    assert sorted(values) == [b"a0", b"a1", b"a2", b"b0", b"b1"]


def test_a_reader_of_a_queue_restores_its_open_file(files):
    reader, restored = RecordReader(queue_of("a")), RecordReader(queue_of("e", "b", None))
    reader.read()
    restored.restore_state(reader.serialize_state())
    assert rest(restored) == rest(RecordReader(files))[1:]


def test_threads_share_one_reader(tmp_path):
    reader = RecordReader(write(tmp_path / "many", numbered("r", 600)))
    with ThreadPoolExecutor(3) as pool:
        values = list(pool.map(lambda _: reader.read()[1], range(600)))
    assert sorted(values) == sorted(numbered("r", 600))


def test_a_missing_file_is_reported_and_passed(files):
    reader = RecordReader(["missing", "b"])
    with pytest.raises(FileNotFoundError, match="missing"):
        reader.read()
    assert rest(reader)[-1] == (2, 1)


@pytest.mark.parametrize("sound", [0, 2])
def test_a_file_cut_inside_a_header_is_reported_until_reset(files, tmp_path, sound):
    (tmp_path / "cut").write_bytes(framed(numbered("c", 3))[: 18 * sound + 5])
    reader, restored = RecordReader(["cut", "b"]), RecordReader(["cut", "b"])
    if sound:
        assert reader.read_up_to(10)[1] == [b"c0", b"c1"]
    for each in (reader, reader, restored):
        with pytest.raises(
            DamagedFile, match=f"offset {18 * sound}: the file ends inside the record's header"
        ):
            each.read()
        restored.restore_state(reader.serialize_state())
    assert counters(reader) == (sound, 0)
    reader.reset()
    assert rest(reader)[0] == ("b:0", b"b0", 1, 0)
