"""A dataset of orders that the real decoder and writer make with no broker, and the changes to it."""

import base64
import gzip
import io
import json
import zlib
from collections import defaultdict
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.config import load_config
from headrace.decode.topic import TopicDecoder
from headrace.maintenance.commit import Changer
from headrace.maintenance.compact import compact
from headrace.maintenance.erase import Erasure
from headrace.maintenance.replay import Replay
from headrace.maintenance.retain import Retention
from headrace.maintenance.values import Values
from headrace.messages import Messages
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts
from tests.clock import FastForwardClock
from tests.decode.support import save
from tests.ingest.rig import encode, read_ids
from tests.shards.writing import fill, ids_in
from tests.steps.support import SHOWN_AT, schema_of

TOPIC = "orders"
DAY_MS = 86_400_000
SCHEMA = schema_of(
    {
        "id": "long",
        "user": ["null", "string"],
        "at": ["null", SHOWN_AT],
        "price": ["null", "double"],
        "items": {"type": "array", "items": "string"},
    }
)
STRICT = {"overrides": {"items": {"shape": [2]}}}
FITTING = {"overrides": {"items": {"shape": [2], "fit": "first"}}}
"""An order with three items is a dead letter under STRICT, and good under this."""

every_kind = pytest.mark.parametrize(
    "output",
    [{}, {"compression": "gzip"}, {"compression": "zlib"}, {"format": "parquet"}],
    ids=["tfrecord", "gzip", "zlib", "parquet"],
)
both_formats = pytest.mark.parametrize("output", [{}, {"format": "parquet"}], ids=["tfrecord", "parquet"])


class Orders:
    """Tests change `topic` or `output`, and then call `restart`."""

    def __init__(self, folder, **output):
        self.folder, self.clock = folder, FastForwardClock()
        self.now_ms = int(self.clock.time() * 1000)
        self.output = {"path": str(folder / "out")} | output
        self.topic = {"framing": "none", "schema": str(save(folder, SCHEMA)), "features": STRICT}
        self.settings = {"kafka": {"bootstrap.servers": "127.0.0.1:1"}, "output": self.output}
        self.settings["topics"] = {TOPIC: self.topic}
        self.path, self.location = folder / "out" / TOPIC, f"{self.output['path']}/{TOPIC}"
        self.options = self.output.get("options")
        self.restart()

    def restart(self):
        self._opened, self._ranges = None, {}

    def order(self, id, days_old=0, is_bad=False, **fields):
        at = self.now_ms - int(days_old * DAY_MS)
        usual = {"user": f"user-{id % 5}", "at": at, "price": None if id % 4 == 0 else id / 2}
        return {"id": id, **usual, "items": ["a", "b", "c"][: 2 + is_bad]} | fields

    def write(self, ids, partition=0, bad=(), **fields):
        """As one entry."""
        rows = [self.order(id, is_bad=id in bad, **fields) for id in ids]
        times_ms = [row["at"] or self.now_ms for row in rows]
        self.write_values([encode(row, SCHEMA) for row in rows], partition, timestamps_ms=times_ms)

    def write_values(self, values, partition=0, store=None, **columns):
        decoder, writer = self._writer(store)
        log = writer.log(partition)
        pending = self._ranges.pop(partition, None) or writer.begin(log.recover(PartitionFacts("id", 0)))
        offsets = range(pending.next_offset, pending.next_offset + len(values))
        columns = {"timestamps_ms": self.now_ms} | columns
        fill(pending, decoder.decode(Messages.of(values, partitions=partition, offsets=offsets, **columns)))
        following = pending.roll()
        log.commit(pending)
        self._ranges[partition] = following

    def write_many(self, shards, rows_each=5, first=0, **options):
        """Return the ids. The entries go to two partitions in turn."""
        ids = range(first, first + shards * rows_each)
        for index in range(shards):
            self.write(ids[index * rows_each :][:rows_each], index % 2, **options)
        return list(ids)

    def store(self):
        return open_store(self.location, self.options, self.folder / "spool")

    def compact(self, size=2**27, store=None):
        return self._change(lambda changer: compact(changer, size), store)

    def retain(self, days, store=None):
        return self._change(Retention(int(days * DAY_MS)).apply, store)

    def erase(self, *values, by="user", store=None, all_dead_letters=False):
        return self._change(lambda each: Erasure(each, by, Values(values), all_dead_letters).run(), store)

    def replay(self, store=None, **topic):
        settings = self.settings | {"topics": {TOPIC: self.topic | {"features": FITTING} | topic}}
        return self._change(lambda changer: Replay(changer, load_config(settings), TOPIC).run(), store)

    def dataset(self):
        return Dataset(self.location, self.options)

    def snapshot(self):
        return headrace.snapshot(self.location, options=self.options)

    def reader(self, **options):
        return headrace.read_shards(self.location, options=self.options, **options)

    def ids(self, **options):
        return ids_of(self.reader(features=["id"], **options))

    def rows(self, **options):
        return self.reader(**options).to_arrow().read_all().to_pylist()

    def files(self, folder="data"):
        return self.store().files(folder)

    def globbed_ids(self):
        """Without Headrace's readers."""
        store, ids = self.store(), []
        for path in store.files("data"):
            if path.endswith(".parquet"):
                with store.open(path) as file:
                    ids += pq.ParquetFile(file).read(["id"], use_threads=False)["id"].to_pylist()
            else:
                ids += ids_in(path, store.read(path))
        return sorted(ids)

    def tensorflow_ids(self):
        names = {"gzip": "GZIP", "zlib": "ZLIB"}
        return sorted(
            read_ids(self.path.glob("data/**/*.tfrecord*"), names.get(self.output.get("compression"), ""))
        )

    def letters(self):
        store = self.store()
        return [
            json.loads(line) for path in self.files("dead-letters") for line in store.read(path).splitlines()
        ]

    def files_that_hold(self, text):
        """Anywhere in the dataset, in any form that it is stored in."""
        store, found = self.store(), []
        for path in (each for folder in store.folders("") for each in store.files(folder)):
            if text.encode() in _contents(store, path):
                found.append(path)
        return found

    def assert_sound(self, ids, letters=0):
        result = verify(self.store())
        assert (result.problems, result.expired, result.is_change_unfinished) == ([], 0, False)
        assert (result.records, result.dead_letters) == (len(ids), letters)
        assert self.globbed_ids() == sorted(self.ids()) == sorted(ids)
        assert len(self.letters()) == letters
        assert self.files("_staging") == []

    def _change(self, make, store):
        changer = Changer(store or self.store(), clock=self.clock)
        with closing(changer.store):
            result = make(changer)
            changer.tidy()
        self.problems = changer.problems
        return result

    def _writer(self, store):
        if self._opened is None:
            config = load_config(self.settings)
            decoder = TopicDecoder(TOPIC, config.topic(TOPIC), None)
            writer = DatasetWriter(config.required_output(), TOPIC, config.topic(TOPIC), "group", store)
            decoder.adopt(writer.pin(decoder.propose(writer.pinned), dict))
            self._opened = decoder, writer
        return self._opened


def ids_of(batches):
    return [id for batch in batches for id in np.asarray(batch["id"]).tolist()]


def counting(store):
    """Return the paths that each method of the store is called with from now on."""
    calls = defaultdict(list)
    for name in ("read", "open", "read_range", "exists", "files"):

        def call(path, *more, _name=name, _real=getattr(store, name), **named):  # noqa: B008
            calls[_name].append(path)
            return _real(path, *more, **named)

        setattr(store, name, call)
    return calls


def _contents(store, path):
    data = store.read(path)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return repr(pq.read_table(io.BytesIO(data)).to_pylist()).encode()
    if data.startswith(b'{"partition"') and b'"reason"' in data:
        return data + b"".join(base64.b64decode(json.loads(line)["value"]) for line in data.splitlines())
    return {"gz": gzip.decompress, "zz": zlib.decompress}.get(path.rpartition(".")[2], bytes)(data)
