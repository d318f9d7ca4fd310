"""read_shards: its order, its state and its shares. tests/training/ compares its values with tf.data's."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
from functools import cache
from itertools import islice

import numpy as np
import obstore
import pytest

import headrace
from headrace.errors import ConfigError, DamagedFile
from headrace.readers.options import Worker
from headrace.readers.reader import Share
from headrace.readers.stored import order
from headrace.shards.files import DatasetFiles
from headrace.shards.tfrecord.compression import PIECE_BYTES
from tests.shards.writing import TOPIC, both_formats, decoded, pinned_writer, write

ROWS = 2000
SHUFFLED = {"shuffle": True, "seed": 7, "batch_size": 30}
FIRST_SHUFFLED = [462, 1804, 1262, 1991, 1, 1714, 541, 1268]


def extend(path, offsets, **options):
    """Ids are offsets. They go to 2 partitions, in shards of 45 rows."""
    output = {"roll": {"records": 45}} | options.pop("output", {})
    writer = pinned_writer(path, output=output, **options)
    for partition in range(2):
        write(writer, decoded(offsets[partition::2], partition=partition), partition=partition)
    writer.close()
    return f"{path}/{TOPIC}"


@pytest.fixture(scope="module")
def cars_as(tmp_path_factory):
    return cache(
        lambda format: extend(tmp_path_factory.mktemp("cars"), range(ROWS), output={"format": format})
    )


@pytest.fixture
def cars(cars_as, file_format):
    return cars_as(file_format)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "_MAX_WINDOW_ROWS", 128)


@pytest.fixture
def opened(monkeypatch):
    paths, open_file = [], DatasetFiles.open
    monkeypatch.setattr(
        DatasetFiles, "open", lambda self, file: paths.append(file.path) or open_file(self, file)
    )
    return paths


def id_batches(batches):
    return [batch["id"].tolist() for batch in batches]


def ids(batches):
    return [id for batch in id_batches(batches) for id in batch]


def resumed(state, dataset, **options):
    batches = headrace.read_shards(dataset, **options)
    batches.load_state_dict(json.loads(json.dumps(state)))
    return batches


@pytest.mark.parametrize("batch_size", [1, 64, ROWS, 5000])
@pytest.mark.parametrize("shuffle", [False, True])
@both_formats
def test_an_epoch_has_each_row_once_in_full_batches(cars, batch_size, shuffle):
    batches = headrace.read_shards(cars, batch_size=batch_size, shuffle=shuffle)
    found = id_batches(batches)
    assert len(found) == len(batches)
    assert {len(batch) for batch in found[:-1]} <= {batch_size}
    flat = [id for batch in found for id in batch]
    assert sorted(flat) == list(range(ROWS))
    assert (flat == [*range(0, ROWS, 2), *range(1, ROWS, 2)]) != shuffle


@both_formats
def test_a_shuffle_depends_on_the_seed_and_the_epoch_and_on_nothing_else(cars, tmp_path):
    batches = headrace.read_shards(cars, **SHUFFLED)
    first, second = ids(batches), ids(batches)
    assert first != second
    assert first[:8] == FIRST_SHUFFLED, "saved states rely on this order"
    assert ids(headrace.read_shards(cars, shuffle=True, seed=8)) != first
    assert ids(headrace.read_shards(cars, shuffle=True)) != ids(headrace.read_shards(cars, shuffle=True))
    copy = extend(tmp_path, range(ROWS), output={"compression": "gzip"})
    again = headrace.read_shards(copy, shuffle=True, seed=7, batch_size=11, features="id")
    assert [ids(again), ids(again)] == [first, second]


def test_a_shuffle_mixes_the_whole_dataset(cars):
    found = np.array(ids(headrace.read_shards(cars, **SHUFFLED)))
    assert abs(np.corrcoef(found, np.arange(ROWS))[0, 1]) < 0.3
    assert np.mean(np.diff(found) == 2) < 0.03  # Neighbours in a shard.


@pytest.mark.parametrize(
    "options", [{"batch_size": 30}, SHUFFLED, SHUFFLED | {"seed": None, "shard": (1, 3)}]
)
def test_a_state_after_any_batch_resumes_at_the_next(cars, options):
    batches = headrace.read_shards(cars, **options)
    list(batches)
    states, epoch = [batches.state_dict()], []
    for batch in batches:
        states.append(batches.state_dict())
        epoch.append(batch["id"].tolist())
    between_epochs, following = batches.state_dict(), id_batches(batches)
    again = headrace.read_shards(cars, **options)
    for taken, state in enumerate(states):
        again.load_state_dict(json.loads(json.dumps(state)))
        assert again.state_dict() == state
        assert id_batches(again) == epoch[taken:]
    assert id_batches(again) == id_batches(resumed(between_epochs, cars, **options)) == following


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("label", ["failure", "tyres"])
@both_formats
def test_resuming_among_rows_that_are_skipped(fleet, shuffle, label):
    options = {"shuffle": shuffle, "label": label, "batch_size": 37, "split": "train", "shard": (1, 2)}
    batches = headrace.read_shards(fleet.path, **options)
    steps = [(inputs["id"].tolist(), batches.state_dict()) for inputs, _ in batches]
    assert len(steps) == len(batches) > 3
    for taken, (_, state) in enumerate(steps, 1):
        rest = [inputs["id"].tolist() for inputs, _ in resumed(state, fleet.path, **options)]
        assert rest == [batch for batch, _ in steps[taken:]]


@pytest.mark.parametrize(("shuffle", "most"), [(False, 2), (True, order.LANES + 2)])
@both_formats
def test_resuming_opens_only_the_shards_that_are_left(cars, opened, shuffle, most):
    batches = headrace.read_shards(cars, shuffle=shuffle)
    assert opened == []
    options = {"shuffle": shuffle, "batch_size": 20}
    batches = headrace.read_shards(cars, **options)
    states = [batches.state_dict() for _ in batches]
    assert len(opened) == len(set(opened)) == 46
    opened.clear()
    assert len(ids(resumed(states[-3], cars, **options))) == 40
    assert len(opened) <= most


def test_another_process_resumes_although_the_dataset_has_grown(tmp_path, monkeypatch):
    monkeypatch.undo()
    path = extend(tmp_path, range(500))
    batches = headrace.read_shards(path, shuffle=True, batch_size=30)
    loop = iter(batches)
    list(islice(loop, 5))
    state = json.dumps(batches.state_dict())
    extend(tmp_path, range(500, 700))
    program = (
        "import headrace, json, sys\n"
        "batches = headrace.read_shards(sys.argv[1], shuffle=True, batch_size=30)\n"
        "batches.load_state_dict(json.loads(sys.argv[2]))\n"
        "print([len(batches), *([batch['id'].tolist() for batch in batches] for _ in range(2))])\n"
        "assert not {'tensorflow', 'pyarrow'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", program, path, state], stdout=subprocess.PIPE, check=True)
    assert json.loads(printed.stdout) == [17, id_batches(loop), id_batches(batches)]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 8},
        {"shuffle": False},
        {"batch_size": 31},
        {"features": "id"},
        {"label": "speed"},
        {"shard": (0, 2)},
        {"between": ("2026-01-01", None)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_state_for_other_options_is_refused_by_name(cars, change):
    state = headrace.read_shards(cars, **SHUFFLED).state_dict()
    with pytest.raises(ConfigError, match=f"the state is for {next(iter(change))}="):
        resumed(state, cars, **SHUFFLED | change)


def test_a_state_that_does_not_fit_is_refused(cars, tmp_path):
    other = extend(tmp_path, range(100))
    early = headrace.snapshot(other)
    extend(tmp_path, range(100, 200))
    state = headrace.read_shards(other).state_dict()
    assert len(ids(resumed(state, other, snapshot=headrace.snapshot(other)))) == 200
    for given, dataset, options, message in [
        (state, cars, {}, "is for dataset="),
        (state, other, {"snapshot": early}, "snapshot: the state is for another snapshot"),
        (state, other, {"since": early}, "is for since="),
        (state | {"version": 99}, other, {}, "needs a newer Headrace"),
        (state | {"position": {}}, other, {}, "not a state of read_shards"),
        (json.loads(early), other, {}, "this is a 'snapshot'"),
        ("text", other, {}, "not a state of read_shards"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resumed(given, dataset, **options)


def test_after_a_shard_expires_only_a_state_inside_an_epoch_is_refused(tmp_path, caplog):
    path = extend(tmp_path, range(200))
    batches = headrace.read_shards(path, **SHUFFLED)
    first, *_, last = [batches.state_dict() for _ in batches]
    min((tmp_path / TOPIC / "data").iterdir()).unlink()
    left = sorted(ids(headrace.read_shards(path)))
    extend(tmp_path, range(200, 300))
    with pytest.raises(headrace.HeadraceError, match=r"cannot be finished.*shards have been removed"):
        resumed(first, path, **SHUFFLED)
    caplog.clear()
    after_loop, in_loop = (resumed(state, path, **SHUFFLED) for state in (batches.state_dict(), last))
    assert "passing over 1 expired shard" in caplog.text
    assert ids(in_loop) == []
    assert sorted(ids(after_loop)) == sorted(ids(in_loop)) == left and len(left) == 155


@pytest.mark.parametrize("options", [{"features": 5}, {"features": ["id", None]}, {"label": ["id"]}])
def test_an_option_of_the_wrong_type_is_named(cars, options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}: expected"):
        headrace.read_shards(cars, **options)


def test_a_refusal_shows_a_range_of_time_as_times(cars):
    state = headrace.read_shards(cars, between=("2026-01-01", None)).state_dict()
    with pytest.raises(ConfigError, match=r"between=\['2026-01-01T00:00:00.000Z', None\]"):
        resumed(state, cars)


def in_share(batches, rank, loader):
    copy = pickle.loads(pickle.dumps(batches))
    copy._reader.divide(Share(Worker(*rank), Worker(*loader)))
    return copy


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_take_equal_steps_and_loaders_divide_the_same_batches(cars, shuffle):
    batches = headrace.read_shards(cars, shuffle=shuffle, batch_size=32)
    ranks = [id_batches(in_share(batches, (rank, 3), (0, 1))) for rank in range(3)]
    assert [len(each) for each in ranks] == [21] * 3
    assert sorted(id for each in ranks for batch in each for id in batch) == list(range(ROWS))
    assert [batch for n in range(4) for batch in id_batches(in_share(batches, (1, 3), (n, 4)))] == ranks[1]


def test_a_state_fits_every_rank_but_no_other_count_of_ranks_or_loaders(cars):
    batches = headrace.read_shards(cars, **SHUFFLED)
    first = in_share(batches, (0, 2), (0, 1))
    next(iter(first))
    restored = resumed(first.state_dict(), cars, **SHUFFLED)
    rest = [batch for n in range(2) for batch in id_batches(in_share(restored, (1, 2), (n, 2)))]
    assert rest == id_batches(in_share(batches, (1, 2), (0, 1)))[1:]
    with pytest.raises(ConfigError, match="world_size=2, and this reader has 3"):
        in_share(restored, (0, 3), (0, 1))
    with pytest.raises(ConfigError, match="world_size=2, and this reader has 1"):
        list(restored)
    restored = resumed(in_share(batches, (0, 1), (1, 2)).state_dict(), cars, **SHUFFLED)
    with pytest.raises(ConfigError, match="num_workers=2, and this is worker 1 of 3"):
        in_share(restored, (0, 1), (1, 3))


def test_leaving_a_loop_stops_its_thread_and_the_next_loop_is_a_whole_epoch(cars):
    batches = headrace.read_shards(cars, **SHUFFLED)
    threads = set(threading.enumerate())
    for _ in batches:
        (reading,) = set(threading.enumerate()) - threads
        break
    reading.join()
    whole = headrace.read_shards(cars, **SHUFFLED)
    assert ids(whole) != ids(whole) == ids(batches)


@both_formats
def test_arrays_own_their_memory(fleet):
    for value in next(iter(headrace.read_shards(fleet.path, batch_size=5))).values():
        for array in (value.values, *value.row_splits) if isinstance(value, tuple) else (value,):
            assert array.flags.owndata
            assert array.flags.writeable


def test_a_dataset_with_no_rows_gives_no_batches(cars):
    batches = headrace.read_shards(cars, since=headrace.snapshot(cars), shuffle=True)
    assert (len(batches), list(batches)) == (0, [])


@both_formats
def test_a_damaged_shard_is_named_after_the_batches_before_it(tmp_path, file_format):
    batches = headrace.read_shards(extend(tmp_path, range(200), output={"format": file_format}), batch_size=5)
    _, second, *_ = sorted((tmp_path / TOPIC / "data").iterdir())
    whole = second.read_bytes()
    for data, message in [
        (whole[:-1], "bytes, and the log says"),
        (whole[:-5] + b"!" + whole[-4:], "checksum"),
    ]:
        second.write_bytes(data)
        loop = iter(batches)
        assert len(list(islice(loop, 9))) == 9
        with pytest.raises(DamagedFile, match=f"{second.name}.*{message}"):
            list(loop)
    second.unlink()
    with pytest.raises(headrace.HeadraceError, match=f"{second.name} has been removed"):
        list(batches)


def test_a_tfrecord_shard_is_fetched_from_s3_in_large_pieces(s3, monkeypatch):
    output = {"options": s3.options, "roll": {"records": 10_000}}
    path, ranges, get_range = extend(s3.new_url(), range(20_000), output=output), [], obstore.get_range
    monkeypatch.setattr(obstore, "get_range", lambda *args, **at: ranges.append(at) or get_range(*args, **at))
    assert len(ids(headrace.read_shards(path, options=s3.options))) == 20_000
    assert len(ranges) == 2 and all(each["end"] > PIECE_BYTES for each in ranges)


def send_ids(batches, results):
    results.put(ids(batches))


@both_formats
def test_s3_gives_the_same_order_and_resumes_in_a_forked_or_an_unpickled_copy(cars, s3, file_format):
    url = s3.new_url()
    path = extend(url, range(ROWS), output={"options": s3.options, "format": file_format})
    batches = headrace.read_shards(path, options=s3.options, **SHUFFLED)
    expected = ids(headrace.read_shards(cars, **SHUFFLED))
    loop = iter(batches)
    assert ids(islice(loop, 10)) == expected[:300]
    loop.close()
    state = batches.state_dict()
    assert s3.options["secret_access_key"] not in json.dumps(state)
    batches.load_state_dict(state)
    assert ids(pickle.loads(pickle.dumps(batches))) == expected[300:]
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    child = fork.Process(target=send_ids, args=(batches, results), daemon=True)
    child.start()
    assert results.get(timeout=60) == expected[300:]
    child.join()
