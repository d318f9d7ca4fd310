"""Seeded streams, joined by Headrace and by a plain loop."""

import random

import pytest

from headrace.joins import pieces, step
from tests.joins.offline import OfflineShop
from tests.joins.shop import MINUTE_MS, Shop, click, customer, impression, joined_by_loop
from tests.steps.support import SHOWN_AT

# On this grid, many times are equal, or at the edge of a window or a millisecond from it.
GRID_MS = 10 * MINUTE_MS
LATE_MS = MINUTE_MS

KEYS = {
    "text": ("request", lambda row: row["request"]),
    "integer": ("user", lambda row: row["user"]),
    "both": (
        ["request", "user"],
        lambda row: None if None in (key := (row["request"], row["user"])) else key,
    ),
}


class Stream:
    """Makes rows of each role, and keeps them by partition."""

    def __init__(self, shop, rng, partitions):
        self.shop, self.rng, self.count = shop, rng, 0
        self.logs = {
            role: [[] for _ in range(count)] for role, count in zip(shop.names, partitions, strict=True)
        }
        self.key = rng.choice(list(KEYS))
        self.requests = [None, "", *map(str, range(rng.choice([1, 12])))]
        nullable = {"request": ["null", "string"], "user": ["null", "long"]}
        shop.use_schema_of("clicks", {"click": "long", **nullable, "at": SHOWN_AT})
        shop.use_schema_of("customers", {"change": "long", "id": "long", "op": "string", "at": SHOWN_AT})
        shop.topics["customers"]["features"] = {"overrides": {"op": {"name": "cdc-op"}}}
        shop.join["labels"]["clicks"]["key"] = KEYS[self.key][0]

    def send(self, role, partition, slots):
        """Some rows whose times are around these points of the grid."""
        rng, rows = self.rng, []
        for _ in range(rng.randint(1, 12)):
            self.count += 1
            at = rng.choice(slots) * GRID_MS + rng.choice([-1, 0, 0, 0, 1])
            keys = {"request": rng.choice(self.requests), "user": rng.choice([None, 0, -1, 2**62])}
            if role == "customers":
                operation = rng.choice("cud")
                rows.append(customer(self.count, keys["user"] or 0, at, op=operation) | {"cdc-op": operation})
            else:
                rows.append((click if role == "clicks" else impression)(self.count, at, **keys))
                rows += rows[-1:] * (role == "clicks" and rng.random() < 0.2)
        self.logs[role][partition] += rows
        self.shop.send_rows(role, rows, partition)

    def expected(self):
        impressions, clicks, customers = ([row for log in each for row in log] for each in self.logs.values())
        keyed = (
            [row | {"request": KEYS[self.key][1](row)} for row in each] for each in (impressions, clicks)
        )
        return joined_by_loop(*keyed, customers)


def found(shop):
    names = "clicks-count", "clicks.click", "customers.change"
    rows = shop.joined()
    assert all(row["clicks"] == (row["clicks-count"] > 0) for row in rows.values())
    return {id: tuple(map(row.get, names)) for id, row in rows.items()}


@pytest.fixture
def small_limits(monkeypatch):
    """A step then takes several chunks, and the file of pieces often starts afresh."""
    for module, name, value in (
        (step, "_CHUNK_BYTES", 4000),
        (step, "_PART_BYTES", 2000),
        (pieces, "_ASSURED_BYTES", 0),
        (pieces, "_SPARE_SHARE", 1),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_commits_steps_and_restarts_gives_the_same_rows(seed, tmp_path, connection, request):
    rng = random.Random(seed)
    partitions = [rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 2)]
    shop = OfflineShop(tmp_path, connection, partitions)
    shop.output |= {"format": ["tfrecord", "parquet"][seed % 2], "roll": {"age": "1s", "records": 20}}
    shop.topics["impressions"]["splits"] = {"by": "id", "fractions": {"a": 0.5, "b": 0.5}}
    if seed % 3:
        request.getfixturevalue("small_limits")
    stream = Stream(shop, rng, partitions)
    every_partition = [(role, index) for role, logs in stream.logs.items() for index in range(len(logs))]
    for first_slot in range(0, 12, 4):
        with shop.opened() as join:
            for slot in range(first_slot, first_slot + 4):
                # Rows may be of any age. Labels and changes come out of order, and within their lateness.
                stream.send("impressions", rng.randrange(partitions[0]), range(slot - 6, slot + 1))
                stream.send("clicks", rng.randrange(partitions[1]), range(slot, slot + 3))
                stream.send("customers", rng.randrange(partitions[2]), range(slot, slot + 2))
                for each in (each for each in every_partition if rng.random() < 0.6):
                    shop.commit(*each)
                shop.set_time(slot * GRID_MS + LATE_MS + rng.choice([-1, 0]))
                shop.take_steps(join, most=rng.randint(1, 2))
    for each in every_partition:
        shop.commit(*each)
    shop.set_time(100 * GRID_MS)
    assert shop.run_join()
    assert found(shop) == stream.expected()
    assert not shop.skipped()


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_runs_of_the_service_give_the_same_rows(broker, tmp_path, file_format):
    rng, partitions = random.Random(file_format), (3, 4, 2)
    shop = Shop(broker, "", tmp_path, partitions)
    shop.output |= {"format": file_format, "roll": {"records": 3}}
    stream = Stream(shop, rng, partitions)
    for run in range(2):
        for role, count in zip(shop.names, partitions, strict=True):
            for partition in [*range(count - 1)] * 2:  # The last one is idle.
                stream.send(role, partition, range(10 * run, 10 * run + 6))
        shop.run_to_end()
        assert found(shop) == stream.expected()
