"""Makes batches, samples and datasets from plain columns, with no broker."""

import json

import numpy as np

from headrace.drift.compare import compare_profiles
from headrace.drift.profile import for_baseline, profile_features
from headrace.drift.sample import Sample
from headrace.features.batch import Batch, Column, Decoded, Layout
from headrace.features.feature import JOIN_FORMAT, DType, FeatureSet, LogicalType, ReaderSchema
from headrace.features.naming import FieldPath
from headrace.messages import Messages
from tests.shards.writing import FACTS, NOON_MS, TOPIC, open_writer, write

THRESHOLD = 0.1
TYPES = {"b": DType.INT64, "i": DType.INT64, "f": DType.FLOAT64, "U": DType.BYTES, "S": DType.BYTES}


def batch_of(table):
    """A column is an array, a masked array, or a list of arrays, one for each row."""
    features, columns = [], {}
    for name, values in table.items():
        path, splits = FieldPath(name), ()
        if isinstance(values, list):
            splits = (np.cumsum([0, *map(len, values)]),)
            path, values = path.items(), np.concatenate(values)
        if np.ma.isMaskedArray(values):
            features.append(path.mask_feature())
            columns[path.mask_name] = Column(~np.ma.getmaskarray(values), splits)
            path, values = path.present(), values.data
        dtype = DType.FLOAT32 if values.dtype == np.float32 else TYPES[values.dtype.kind]
        features.append(path.feature(dtype, LogicalType.BOOLEAN if values.dtype.kind == "b" else None))
        if dtype == DType.BYTES:
            values = [each.encode() if isinstance(each, str) else each for each in values.tolist()]
        columns[name] = Column(values, splits)
    return Batch.from_columns(Layout(FeatureSet(features)), len(next(iter(table.values()))), columns)


def profiles_of(table):
    batch = batch_of(table)
    zeros = np.zeros(len(batch), np.int64)
    schema = ReaderSchema(JOIN_FORMAT, "", False, batch.features)  # A join's features keep their types.
    return profile_features(schema, Sample(batch, zeros, zeros, 1.0, 0, []))


def baseline_of(table):
    return {name: for_baseline(name, each) for name, each in profiles_of(table).items()}


def compared(before, now):
    found = compare_profiles(baseline_of(before), profiles_of(now), THRESHOLD)
    return {each.name: each for each in found}


def store(folder, *tables, file_format="tfrecord", times_ms=None, partition=0, output=None, **topic):
    """Append a shard for each table, and return the dataset's path. `times_ms` has an array for each."""
    writer = open_writer(folder, output={"format": file_format, **(output or {})}, **topic)
    batches = list(map(batch_of, tables))
    writer.pin(ReaderSchema("avro", json.dumps("long"), False, batches[0].features), dict)
    offset, parts = writer.log(partition).recover(FACTS).next_offset, []
    for number, batch in enumerate(batches):
        offsets = np.arange(len(batch)) + (offset := max(offset, 0))
        stamps = NOON_MS + offsets if times_ms is None else times_ms[number]
        messages = Messages.of(
            [b"x"] * len(batch), partitions=partition, offsets=offsets, timestamps_ms=stamps
        )
        parts.append(Decoded(messages, batch, np.arange(len(batch)), {}, ["1"], np.zeros_like(offsets)))
        offset += len(batch)
    write(writer, *parts, partition=partition)
    return f"{folder}/{TOPIC}" if isinstance(folder, str) else folder / TOPIC
