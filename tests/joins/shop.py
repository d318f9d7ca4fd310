"""Impressions, clicks and customers on a broker, a service that joins them, and a loop that does too."""

import time
import uuid
from collections import defaultdict
from functools import cached_property

import headrace
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.decode.support import save
from tests.ingest.rig import Rig, encode
from tests.steps.support import SHOWN_AT, schema_of

MINUTE_MS = 60_000
WITHIN_MS = 30 * MINUTE_MS
LONG_AGO_MS = 1_700_000_000_000

SCHEMAS = {
    "impressions": schema_of(
        {"id": "long", "request": ["null", "string"], "user": ["null", "long"], "at": SHOWN_AT}
    ),
    "clicks": schema_of({"click": "long", "request": ["null", "string"], "at": SHOWN_AT}),
    "customers": schema_of(
        {"change": "long", "id": "long", "tags": {"type": "array", "items": "string"}, "at": SHOWN_AT}
    ),
}


def now_ms():
    return int(time.time() * 1000)


def impression(id, at=0, **fields):
    """Times are from LONG_AGO_MS."""
    return {"id": id, "request": f"r{id}", "user": None, "at": LONG_AGO_MS + at} | fields


def click(id, at=0, **fields):
    return {"click": id, "request": f"r{id}", "at": LONG_AGO_MS + at} | fields


def customer(change, id, at=0, **fields):
    return {"change": change, "id": id, "tags": [f"t{change}"], "at": LONG_AGO_MS + at} | fields


class Shop(Rig):
    """Tests change `topics` by role and `join`, like a Rig's settings. `names` has each role's topic."""

    def __init__(self, broker, topic, folder, partitions=(2, 3, 1), suffix=""):
        super().__init__(broker, topic, folder)
        self.names = {role: role + suffix for role in SCHEMAS}
        self.schemas, self.topics = dict(SCHEMAS), {}
        for (role, name), count in zip(self.names.items(), partitions, strict=True):
            broker.create_topic(name, count)
            schema = save(folder, SCHEMAS[role], f"{role}.avsc")
            self.topics[role] = {"framing": "none", "schema": str(schema), "time": "at"}
        self.join = {
            "rows": self.names["impressions"],
            "labels": {self.names["clicks"]: {"key": "request", "within": "30m"}},
            "lookups": {self.names["customers"]: {"key": {"user": "id"}}},
        }
        self.settings["topics"] = {self.names[role]: each for role, each in self.topics.items()}
        self.settings["joins"] = {"ctr": self.join}
        self.path = folder / "out" / "ctr"

    def use_schema_of(self, role, fields):
        self.schemas[role] = schema_of(fields)
        save(self.folder, self.schemas[role], f"{role}.avsc")

    def values(self, role, rows):
        return [row and encode(row, self.schemas[role]) for row in rows]

    def send_rows(self, role, rows, partition=0, **options):
        self.send(self.values(role, rows), partition, self.names[role], **options)

    def send(self, values, partition=0, topic=None, **options):
        for value in values:
            self._producer.produce(topic, value, partition=partition, **options)
        assert self._producer.flush(60) == 0

    @cached_property
    def _producer(self):
        """Each new one takes half a second to get its id."""
        return self.producer()

    def run_to_end(self):
        """In a new group, since the embedded broker is slow to let a member join one that has been left."""
        self.kafka["group.id"] = uuid.uuid4().hex
        return super().run_to_end()

    def dataset(self, role):
        return Dataset(self.path.with_name(self.names.get(role, role)))

    def joined(self, name="ctr", **options):
        """By the impression's id, with real nulls, after checking that none is there twice."""
        path = self.path.with_name(name)
        assert not verify(open_store(path)).problems
        rows = headrace.read_shards(path, **options).to_arrow().read_all().to_pylist()
        assert len({row["id"] for row in rows}) == len(rows)
        return {row["id"]: row for row in rows}

    def column(self, feature, name="ctr"):
        return {id: row[feature] for id, row in self.joined(name).items()}

    def skipped(self, name="ctr"):
        totals = defaultdict(int)
        for log in self.dataset(name).partitions.values():
            for kind, count in log.skipped.items():
                totals[kind] += count
        return dict(totals)


def joined_by_loop(impressions, clicks, customers, within_ms=WITHIN_MS):
    """By id, (the count of clicks, the earliest one, the customer's change). Give them in the logs' order."""
    expected = {}
    for row in impressions:
        own = [each for each in clicks if row["request"] is not None and each["request"] == row["request"]]
        own = [each for each in own if row["at"] <= each["at"] <= row["at"] + within_ms]
        first = min(own, key=lambda each: each["at"], default={})
        known = [each for each in customers if each["id"] == row["user"] and each["at"] <= row["at"]]
        newest = max(reversed(known), key=lambda each: each["at"], default={})
        expected[row["id"]] = (
            len(own),
            first.get("click"),
            None if newest.get("cdc-op") == "d" else newest.get("change"),
        )
    return expected
