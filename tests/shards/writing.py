"""Writes datasets with the real writer and no broker. Each record's `id` says where it came from."""

import gzip
import json
import struct
import zlib

import numpy as np
import pytest

from headrace.config import OutputConfig, TopicConfig
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Column, Decoded, Layout
from headrace.features.feature import DType, Feature, FeatureSet, ReaderSchema
from headrace.ingest.writer import write_output
from headrace.messages import BadMessages, Messages
from headrace.pipeline.pipeline import Output
from headrace.pipeline.policy import ErrorPolicy
from headrace.pipeline.reassembly import ChunkProgress
from headrace.shards.writer.dataset import DatasetWriter
from headrace.sink import PartitionFacts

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

both_formats = pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])


def decoded(offsets, *, partition=0, bad=(), tombstones=(), timestamps=None, rows_each=1, layout=LAYOUT):
    """A row's id is its offset, and its speed is half of that."""
    offsets = list(offsets)
    timestamps = [NOON_MS + offset for offset in offsets] if timestamps is None else timestamps
    messages = Messages.of(
        [None if offset in tombstones else b"\xff%d" % offset for offset in offsets],
        partitions=partition,
        offsets=offsets,
        timestamps_ms=timestamps,
        keys=[b"key"] * len(offsets),
        headers=[[("h", b"1")]] * len(offsets),
    )
    good = [index for index, offset in enumerate(offsets) if offset not in bad and offset not in tombstones]
    row_messages = np.repeat(np.array(good, np.int64), rows_each)
    ids = np.array(offsets, np.int64)[row_messages]
    return Decoded(
        messages=messages,
        batch=Batch.from_columns(layout, len(ids), {"id": Column(ids), "speed": Column(ids / 2)}),
        row_messages=row_messages,
        faults={i: Fault(Reason.TRUNCATED, "cut short") for i, offset in enumerate(offsets) if offset in bad},
        schema_ids=["7", "8"],
        message_schemas=np.zeros(len(offsets), np.int64),
    )


def open_writer(path, *, group="group", store=None, output=None, **topic):
    config = OutputConfig.model_validate({"path": path, **(output or {})})
    return DatasetWriter(config, TOPIC, TopicConfig.model_validate(topic), group, store)


def pinned_writer(path, **options):
    writer = open_writer(path, **options)
    writer.pin(READER, dict)
    return writer


def add(pending, batch, start, on_error="dead-letter"):
    """As the service does. Return how many of the messages are then in."""
    messages, policy = batch.messages, ErrorPolicy(TOPIC, TopicConfig(format="example", on_error=on_error))
    output = Output(messages, batch, BadMessages.among(messages, batch.faults), ChunkProgress())
    return write_output(pending, output, start, policy)


def fill(pending, batch, **policy):
    done = 0
    while done < len(batch.messages):
        done = add(pending, batch, done, **policy)
    return pending


def write(writer, *batches, partition=0, **policy):
    """Recover, then commit whenever a range is full and after each batch. Return those entries."""
    log, entries = writer.log(partition), []
    pending = writer.begin(log.recover(FACTS))
    for batch in batches:
        done = 0
        while done < len(batch.messages):
            done = add(pending, batch, done, **policy)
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
