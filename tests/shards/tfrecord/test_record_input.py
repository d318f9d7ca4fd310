import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
import pytest

from headrace.errors import ConfigError, DamagedFile, HeadraceError
from headrace.shards.tfrecord.record_input import RecordInputBase as RecordInput
from tests.shards.tfrecord.files import framed, numbered, write

IN_FILE_ORDER = {"file_buffer_size": 1, "batch_size": 1}


def take(batches, count):
    return list(islice(chain.from_iterable(batches), count))


def fill(folder, sizes):
    files = {f"f{index:02}": numbered(f"{index}-", size) for index, size in enumerate(sizes)}
    for name, records in files.items():
        write(folder / name, records)
    return sorted(chain.from_iterable(files.values()))


@pytest.mark.parametrize("buffer_size", [1, 7, 10_000])
def test_each_epoch_holds_every_record_once(tmp_path, buffer_size):
    records = fill(tmp_path, [0, 1, 63, 64, 65, 128, 200] * 3)
    seen = take(RecordInput(tmp_path / "*", file_buffer_size=buffer_size, batch_size=50), 3 * len(records))
    epochs = [seen[start : start + len(records)] for start in range(0, len(seen), len(records))]
    assert [sorted(epoch) for epoch in epochs] == [records] * 3
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_batch_is_whole_even_if_it_spans_epochs(tmp_path):
    records = fill(tmp_path, [3])
    assert sorted(next(RecordInput(tmp_path / "*", batch_size=9))) == sorted(records * 3)
    assert next(RecordInput(tmp_path / "*", batch_size=0)) == []


def test_the_order_follows_from_the_seed_alone(tmp_path):
    fill(tmp_path, [150] * 20)

    def order(**options):
        return take(RecordInput(tmp_path / "*", file_buffer_size=100, **options), 7000)

    assert order(file_parallelism=1) == order(file_parallelism=3, batch_size=5) == order()
    assert order(file_random_seed=0) != order() != order(file_random_seed=-1)


def test_the_order_stays_the_same_between_releases(tmp_path):
    fill(tmp_path, [2, 2, 2])
    batch = next(RecordInput(tmp_path / "*", file_buffer_size=3, batch_size=6))
    assert b" ".join(batch) == b"1-1 1-0 2-1 2-0 0-0 0-1"


def test_files_and_records_are_well_mixed(tmp_path):
    fill(tmp_path, [1000] * 8)
    seen = [record.split(b"-") for record in take(RecordInput(tmp_path / "*", file_buffer_size=2000), 1000)]
    assert min(Counter(file for file, _ in seen).values()) > 80
    assert len({file for file, _ in seen[:64]}) == 8
    assert 0.4 < np.mean(np.diff([int(index) for _, index in seen]) > 0) < 0.6


def test_new_files_join_at_the_next_epoch(tmp_path):
    old = fill(tmp_path, [10])
    batches = RecordInput(tmp_path / "*", batch_size=5)
    first = next(batches)
    write(tmp_path / "during", numbered("d", 5))
    assert sorted(first + next(batches)) == old
    write(tmp_path / "between", numbered("b", 5))
    assert sorted(take(batches, 20)) == sorted(old + numbered("b", 5) + numbered("d", 5))


@pytest.mark.parametrize(("ratio", "shift"), [(0.25, 2), (0.5, 5), (0.7, 7), (1, 0), (1.5, 0), (-0.5, 0)])
def test_the_shift_ratio_rotates_the_files_of_every_epoch(tmp_path, ratio, shift):
    fill(tmp_path, [1] * 10)
    plain = take(RecordInput(tmp_path / "*", **IN_FILE_ORDER), 20)
    shifted = take(RecordInput(tmp_path / "*", file_shuffle_shift_ratio=ratio, **IN_FILE_ORDER), 20)
    assert shifted == plain[shift:10] + plain[:shift] + plain[10 + shift :] + plain[10 : 10 + shift]


def test_patterns(tmp_path):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    write(tmp_path / "a", [b"a"])
    write(tmp_path / "deep" / "er" / "b,c", [b"b"])
    assert sorted(next(RecordInput(f"{tmp_path}/a,{tmp_path}/**", batch_size=3))) == [b"a", b"a", b"b"]
    assert next(RecordInput([f"{tmp_path}/deep/er/b,c"], batch_size=2)) == [b"b", b"b"]


def test_threads_share_one_stream(tmp_path):
    records = fill(tmp_path, [500] * 4)
    batches = RecordInput(tmp_path / "*", file_buffer_size=50, batch_size=10)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(chain.from_iterable(pool.map(lambda _: next(batches), range(200)))) == records


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no local file matches"):
        next(RecordInput(tmp_path / "*"))
    fill(tmp_path, [0, 0])
    with pytest.raises(HeadraceError, match="2 files but no record"):
        next(RecordInput(tmp_path / "*"))


def test_damage_fails_every_later_call(tmp_path):
    (tmp_path / "cut").write_bytes(framed([b"a0", b"a1"])[:20])
    batches = RecordInput(tmp_path / "*")
    for _ in range(2):
        with pytest.raises(DamagedFile, match="cut is damaged at offset 18"):
            next(batches)


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": -1},
        {"batch_size": 1.5},
        {"file_buffer_size": 0},
        {"file_parallelism": 0},
        {"file_random_seed": None},
        {"file_shuffle_shift_ratio": "half"},
        {"compression_type": "LZ4"},
    ],
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        RecordInput("*", **option)


def test_threads_end_when_it_is_dropped(tmp_path):
    fill(tmp_path, [100] * 3)
    before = set(threading.enumerate())
    batches = RecordInput(tmp_path / "*", file_buffer_size=1)
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started
    assert not any(thread.is_alive() for thread in started)
