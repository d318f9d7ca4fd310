import gzip
import io
import json
import random
import zlib

import fastavro
import numpy as np
import pytest

import headrace
from headrace.errors import ConfigError, HeadraceError
from headrace.maintenance import values
from headrace.maintenance.commit import Changer
from headrace.maintenance.erase import Erasure
from headrace.maintenance.values import Values, given_values, is_searchable
from headrace.readers.stored import order
from headrace.shards.files import RowsRemoved
from headrace.shards.log.dead_letter import DeadLetter, Header
from headrace.shards.reader import DatasetReader
from tests.features.statistics.oracle import assert_describes
from tests.ingest.rig import encode
from tests.maintenance.orders import DAY_MS, SCHEMA, both_formats, every_kind, ids_of


def letter(value=b"", key=None, headers=(), detail=""):
    return DeadLetter(0, 0, None, "malformed", detail, key, value, [Header(*each) for each in headers])


@every_kind
def test_no_file_holds_the_rows_afterwards_and_the_others_are_as_they_were(orders):
    orders.write_many(6, bad={6, 7})
    orders.write([31, 36])
    orders.compact()
    orders.write_many(2, first=40)
    orders.write([51], 1)
    before, snapshot = orders.rows(), orders.snapshot()
    assert {path.partition("/")[0] for path in orders.files_that_hold("user-1")} == {
        "data",
        "dead-letters",
        "_retired",
    }

    result = orders.erase("user-1", "nobody")

    left = [row for row in before if row["user"] != "user-1"]
    assert (result.rows, result.dead_letters, result.values, result.values_found) == (10, 1, 2, 1)
    assert orders.files_that_hold("user-1") == orders.files_that_hold("nobody") == []
    assert orders.rows() == orders.rows(snapshot=snapshot) == left
    orders.assert_sound([row["id"] for row in left], letters=1)
    prices = np.array([row["price"] for row in left if row["price"] is not None], np.float32)
    statistics = headrace.statistics(orders.location, snapshot=snapshot)
    assert_describes(statistics["price"], prices, nulls=len(left) - len(prices))
    assert len(orders.reader(label="price", batch_size=1)) == len(prices)
    assert orders.erase("user-1").rows == 0


def test_rows_that_only_a_retired_file_holds_go_too(orders):
    orders.write(range(5), days_old=9)
    orders.write([5])
    orders.retain(1)
    assert orders.files_that_hold("user-1")
    assert orders.erase("user-1").rows == 0
    assert orders.files_that_hold("user-1") == []


def test_it_reaches_a_commit_that_a_killed_writer_never_published(orders):
    orders.write(range(5))
    (shard,) = orders.dataset().shards()
    (orders.path / shard.path).rename(orders.path / shard.staged)
    assert orders.erase("user-1").rows == 1
    orders.restart()
    orders.write([5])
    orders.assert_sound([0, 2, 3, 4, 5])


def test_a_copy_that_a_slow_move_has_put_back_is_deleted(orders):
    orders.write_many(2)
    path = next(orders.path.glob("data/*"))
    data = path.read_bytes()
    orders.compact()
    path.write_bytes(data)
    orders.erase("user-1")
    assert orders.files_that_hold("user-1") == []


@both_formats
def test_rows_keep_the_times_that_stood_in_for_their_own(orders):
    orders.topic["time"] = "at"
    times_ms = [orders.now_ms - day * DAY_MS for day in range(10)]
    rows = [orders.order(id, at=None if id % 2 else times_ms[id]) for id in range(10)]
    orders.write_values([encode(row, SCHEMA) for row in rows], timestamps_ms=times_ms)
    orders.erase("0", "1", "9", by="id")
    edges = [f"{np.datetime64(times_ms[day], 'ms')}Z" for day in (5, 2)]
    assert orders.ids(between=edges) == [3, 4, 5]
    (shard,) = orders.dataset().shards()
    assert (shard.min_timestamp_ms, shard.max_timestamp_ms) == (times_ms[8], times_ms[2])
    orders.assert_sound(range(2, 9))


def test_an_item_of_an_array_matches_and_a_null_does_not(orders):
    orders.write([1], items=["x", "gift"])
    orders.write([2], user=None, at=None)
    assert orders.erase("0", by="at").rows == 0
    assert orders.erase("gift", by="items").rows == 1
    orders.assert_sound([2])


def test_a_feature_that_has_been_excluded_is_still_erased_from_older_shards(orders):
    orders.write(range(5))
    orders.topic["features"] = orders.topic["features"] | {"exclude": ["user"]}
    orders.restart()
    orders.write(range(5, 10))
    result = orders.erase("user-1")
    assert (result.rows, result.rows_without_feature) == (1, 5)
    assert orders.files_that_hold("user-1") == []


def test_no_dead_letter_can_be_searched_for_an_added_feature(orders):
    orders.topic["features"] = orders.topic["features"] | {"add": {"loud": 'upper("user")'}}
    orders.write(range(7), bad={6})
    result = orders.erase("USER-1", by="loud")
    assert (result.rows, result.dead_letters, result.unsearched_letters) == (1, 0, 1)


def test_the_value_that_pads_an_array_is_refused(orders):
    orders.topic["features"] = {"overrides": {"items": {"shape": [3], "fit": "first", "fill": "none"}}}
    orders.write([0])
    with pytest.raises(ConfigError, match="pads 'items'"):
        orders.erase("a", "none", by="items")


@both_formats
def test_a_file_that_is_open_gives_no_more_erased_rows(orders, monkeypatch):
    monkeypatch.setattr("headrace.shards.parquet.writer.ROW_GROUP_BYTES", 200_000)
    orders.write(range(20_000))
    dataset = orders.dataset()
    batches = DatasetReader(dataset, ["id"]).read(*dataset.shards())
    assert len(next(batches)) < 20_000
    orders.erase("user-1")
    with pytest.raises(RowsRemoved):
        next(batches)


def test_dead_letters_that_cannot_be_searched_are_counted_and_can_be_removed(orders):
    orders.write([0])
    orders.write_values([b"\xff", gzip.compress(b"user-1"), b"\xff"], keys=[b"of user-1", None, None])
    by_number, by_text = orders.erase("7", by="id"), orders.erase("user-1")
    assert (
        by_number.dead_letters,
        by_number.unsearched_letters,
        by_text.dead_letters,
        by_text.unsearched_letters,
    ) == (
        0,
        3,
        1,
        1,
    )
    assert orders.erase("user-1", all_dead_letters=True).dead_letters == 1
    orders.assert_sound([0], letters=1)
    assert orders.erase("7", by="id", all_dead_letters=True).dead_letters == 1
    orders.assert_sound([0])


def test_a_dry_run_counts_the_same_and_writes_nothing(orders):
    orders.write_many(4, bad={6})
    before = {path: path.read_bytes() for path in orders.path.rglob("*") if path.is_file()}
    counted = Erasure(Changer(orders.store()), "user", Values(["user-1"]), False).dry_run()
    assert {path: path.read_bytes() for path in orders.path.rglob("*") if path.is_file()} == before
    assert counted == orders.erase("user-1")
    assert (counted.rows, counted.dead_letters) == (3, 1)


def test_a_snapshot_warns_and_a_state_from_before_is_refused_by_name(orders, caplog):
    orders.write_many(8)
    snapshot, batches = orders.snapshot(), orders.reader(batch_size=5, shuffle=True)
    next(iter(batches))
    state = batches.state_dict()
    orders.erase("user-1")
    assert len(orders.ids(snapshot=snapshot)) == 32
    assert "without the rows that have been removed since, most recently by `headrace erase`" in caplog.text
    for reader in (batches, orders.reader(batch_size=5, shuffle=True)):
        with pytest.raises(HeadraceError, match=r"cannot be finished.*`headrace erase` \(change 1\)"):
            reader.load_state_dict(state)


def test_a_state_stays_good_if_none_of_its_own_rows_went(orders):
    orders.write(range(5))
    early = orders.snapshot()
    orders.write_many(4, first=5)
    batches = orders.reader(batch_size=5, since=early)
    next(iter(batches))
    state = batches.state_dict()
    orders.erase("3", by="id")
    restored = orders.reader(batch_size=5, since=early)
    restored.load_state_dict(state)
    assert ids_of(restored) == orders.ids(since=early)[5:]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "seed": 1}, {"shuffle": True, "seed": 2, "label": "price"}]
)
def test_readers_on_either_side_of_an_erasure_never_share_a_row(orders, options, monkeypatch, caplog):
    """As a loader's workers do, each reads one stretch of the same epoch."""
    monkeypatch.setattr(order, "_MAX_WINDOW_ROWS", 32)
    orders.write_many(20, 20)
    reader = orders.reader(batch_size=3, **options)._reader
    edges = [reader.batch_count() * part // 4 for part in range(5)]

    def read(part):
        ready = (each for some in reader.read(0, range(*edges[part : part + 2])) for each in some)
        return [
            id for each in ready for id in each.batch.cells("id")[each.bounds[0] : each.bounds[-1]].tolist()
        ]

    before = list(map(read, range(4)))
    erased = set(random.Random(0).sample(range(400), 12))
    orders.erase(*map(str, erased), by="id")

    for part, ids in enumerate(map(read, range(4))):
        assert len(ids) == len(set(ids)) > len(before[part]) / 2
        assert set(ids) <= set(before[part]) - erased
    assert "epochs come up short" in caplog.text


@both_formats
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_reader_that_was_opened_before_gives_all_that_is_left(orders, shuffle):
    ids = orders.write_many(20)
    orders.write([101])
    batches = orders.reader(shuffle=shuffle)
    orders.compact()
    orders.erase("user-1")
    assert sorted(ids_of(batches)) == [id for id in ids if id % 5 != 1]


def test_the_search_finds_what_a_plain_one_does():
    rng = random.Random(1)

    def text(most):
        return "".join(rng.choices("abc", k=rng.randint(1, most)))

    wanted = list({text(6) + text(9) + "abcab" for _ in range(300)})
    letters = [letter(text(300).encode(), text(30).encode()) for _ in range(2000)]
    letters.append(letter(b"x" * (values._WINDOW_BYTES * 2 - 3) + wanted[0].encode()))
    expected = [
        any(each.encode() in one.value or each.encode() in (one.key or b"") for each in wanted)
        for one in letters
    ]
    assert Values(wanted).search.matching(letters).tolist() == expected
    assert 100 < sum(expected) < 1900


def test_the_search_looks_in_every_part_and_through_json_escapes():
    name = 'zoë/"x"'
    found = [letter(key=name.encode()), letter(headers=[("who", name.encode())]), letter(detail=f"by {name}")]
    found += [letter(json.dumps({"n": name}, ensure_ascii=each).encode()) for each in (True, False)]
    found += [letter(rb"zo\u00EB\/\u0022\u0078\""), letter(json.dumps(json.dumps(name)).encode())]
    apart = letter(name[2:].encode(), key=name[:2].encode())
    assert Values([name]).search.matching([*found, apart]).tolist() == [True] * len(found) + [False]


def test_what_counts_as_compressed():
    def container(codec):
        fastavro.writer(file := io.BytesIO(), "string", ["user"], codec=codec)
        return file.getvalue()

    hidden = [container("deflate"), gzip.compress(b"u"), zlib.compress(b"u"), b"\3\5" + bytes(16) + b"x"]
    assert not any(is_searchable(letter(each)) for each in hidden)
    assert not is_searchable(letter(headers=[("headrace-chunk", b"v=1")]))
    assert all(is_searchable(letter(each)) for each in (container("null"), b"\3\0" + bytes(17), b"{}", None))


def test_a_file_of_values_reads_as_people_save_it(tmp_path):
    (path := tmp_path / "users.txt").write_bytes("\ufeffann\r\n\r\n  zoë \r\nbo".encode())
    assert given_values([], path) == ["ann", "zoë", "bo"]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("ann".encode("utf-16"), "save it as UTF-8"),
        ("ann".encode("utf-16-le"), "line 1 is not text"),
        (b"\n \n", "has no values"),
        (b"a\n" + b"x" * 2000, "line 2 has more than 1,024 characters"),
        (b"a\nb\nc\nd\n", "more than 3 values"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, monkeypatch, content, error):
    monkeypatch.setattr(values, "MAX_VALUES", 3)
    (path := tmp_path / "users.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=error):
        given_values([], path)
