"""Writes datasets with the real writer and no broker. Each record's `id` says where it came from."""

import gzip
import json
import struct
import zlib

import numpy as np
from confluent_kafka import Message

from headrace.config import OutputConfig, TopicConfig
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Column
from headrace.features.decoded import Decoded
from headrace.features.feature import DType, Feature, FeatureSet, ReaderSchema
from headrace.features.layout import Layout
from headrace.messages import Messages
from headrace.shards.writer.commit import PartitionFacts
from headrace.shards.writer.dataset import DatasetWriter

TOPIC = "cars"
NOON_MS = 1_767_268_800_000  # 2026-01-01T12:00:00Z
HOUR_MS = 3_600_000
HALVES = {"by": "id", "fractions": {"a": 0.5, "b": 0.5}}
FACTS = PartitionFacts("topic-id", 0)

ID = Feature("id", "id", DType.INT64)
SPEED = Feature("speed", "speed", DType.FLOAT32)
READER = ReaderSchema("avro", "first", False, FeatureSet([ID, SPEED]))
LAYOUT = Layout(READER.features)
_ID_PREFIX = b"\n\x02id\x12"


def decoded(offsets, *, partition=0, bad=(), tombstones=(), timestamps=None, rows_each=1, layout=LAYOUT):
    """A row's id is its offset, and its speed is half of that."""
    offsets = list(offsets)
    timestamps = [NOON_MS + offset for offset in offsets] if timestamps is None else timestamps
    raw = [
        Message(TOPIC, partition, offset, b"key", b"\xff%d" % offset, [("h", b"1")], timestamp=(1, int(at)))
        for offset, at in zip(offsets, timestamps, strict=True)
    ]
    good = [index for index, offset in enumerate(offsets) if offset not in bad and offset not in tombstones]
    row_messages = np.repeat(np.array(good, np.int64), rows_each)
    ids = np.array(offsets, np.int64)[row_messages]
    return Decoded(
        messages=Messages(raw),
        batch=Batch.from_columns(layout, len(ids), {"id": Column(ids), "speed": Column(ids / 2)}),
        row_messages=row_messages,
        faults={i: Fault(Reason.TRUNCATED, "cut short") for i, offset in enumerate(offsets) if offset in bad},
        tombstones=np.array([i for i, offset in enumerate(offsets) if offset in tombstones], np.int64),
        message_bytes=np.ones(len(raw), np.int64),
        schema_ids=["7", "8"],
        message_schemas=np.zeros(len(raw), np.int64),
    )


def open_writer(path, *, group="group", store=None, output=None, **topic):
    config = OutputConfig.model_validate({"path": path, **(output or {})})
    return DatasetWriter(config, TOPIC, TopicConfig.model_validate(topic), group, store)


def pinned_writer(path, **options):
    writer = open_writer(path, **options)
    writer.pin(READER, dict)
    return writer


def fill(pending, batch):
    done = 0
    while done < len(batch.messages):
        done = pending.add(batch, done, len(batch.messages))
    return pending


def write(writer, *batches, partition=0):
    """Recover, then commit whenever a range is full and after each batch. Return those entries."""
    log, entries = writer.log(partition), []
    pending = writer.begin(log.recover(FACTS))
    for batch in batches:
        done = 0
        while done < len(batch.messages):
            done = pending.add(batch, done, len(batch.messages))
            if pending.is_full or done == len(batch.messages):
                rolled, pending = pending, pending.roll()
                entries.append(log.commit(rolled))
    return entries


def ids_in(name, data):
    """Reads a shard's ids without Headrace's scanner, and fails on a partial file."""
    data = {"gz": gzip.decompress, "zz": zlib.decompress}.get(str(name).rpartition(".")[2], bytes)(data)
    ids, at = [], 0
    while at < len(data):
        (length,) = struct.unpack_from("<Q", data, at)
        example, at = data[at + 12 : at + 12 + length], at + 16 + length
        start = example.index(_ID_PREFIX) + len(_ID_PREFIX) + 5
        varint = example[start : start + example[start - 1]]
        ids.append(sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(varint)))
    assert at == len(data)
    return ids


def globbed_ids(folder):
    return sorted(id for path in folder.rglob("*.tfrecord*") for id in ids_in(path, path.read_bytes()))


def edit(path, change):
    """Alter a stored JSON file, as damage would."""
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
