"""Reads records of Headrace's own shards back into a Batch, with no TensorFlow."""

import sys
from collections.abc import Sequence

import numpy as np
from pydantic import ByteSize

from headrace.config import Limits
from headrace.decode.example.declared import LIST, Key
from headrace.decode.example.decoder import ExampleDecoder
from headrace.decode.format import Bodies
from headrace.errors import DamagedFile
from headrace.features.batch import Batch, Column
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.layout import Layout

_STORED_AS = {DType.BOOL: DType.INT64, DType.FLOAT64: DType.BYTES}


def read_examples(features: FeatureSet, payloads: Sequence[bytes]) -> Batch:
    """`features` is the version that the shard was written with."""
    lists = _read_lists(features, payloads)
    columns: dict[str, Column] = {}
    try:
        for feature in features:
            if feature.name not in features.implied_masks:
                columns |= _restore(feature, lists)
        return Batch.from_columns(Layout(features), len(payloads), columns)
    except ValueError:
        raise DamagedFile("the records do not hold the features that the dataset lists") from None


def _read_lists(features: FeatureSet, payloads: Sequence[bytes]) -> dict[str, Column]:
    types = {each.name: _STORED_AS.get(each.dtype, each.dtype) for each in features}
    types |= {level.lengths_name: DType.INT64 for each in features for level in each.levels[1:]}
    keys = [Key(name, dtype, LIST) for name, dtype in types.items()]
    layout = Layout(FeatureSet(feature for key in keys for feature in key.features()))
    decoder = ExampleDecoder(keys, layout, Limits(decoded_size=ByteSize(sys.maxsize)))
    batch, faults, _ = decoder.decode(Bodies.join(payloads), [decoder.compile(None)])
    for index, fault in faults.items():
        raise DamagedFile(f"record {index} is not one of the dataset's Examples: {fault.detail}")
    return batch.columns()


def _restore(feature: Feature, lists: dict[str, Column]) -> dict[str, Column]:
    values, (row_splits,) = lists[feature.name]
    if feature.dtype == DType.FLOAT64:
        values = np.frombuffer(b"".join(values), "<f8")
    if feature.mask and feature.omitted_when_null:
        present = np.diff(row_splits) > 0
        every = np.full(len(present), b"" if feature.dtype == DType.BYTES else 0, values.dtype)
        every[present] = values
        return {feature.mask: Column(present), feature.name: Column(every)}
    lengths = [lists[level.lengths_name] for level in feature.levels[1:]]
    outermost = lengths[0].row_splits[0] if lengths else row_splits
    inner = [np.concatenate([[0], np.cumsum(each.values)]) for each in lengths]
    return {feature.name: Column(values, (outermost, *inner) if feature.levels else ())}
