"""A few rows of the newest shards, as plain values."""

import math
from itertools import chain, islice, pairwise
from typing import Any

from headrace.decode.example.stored import read_examples
from headrace.features.batch import Batch
from headrace.features.feature import Feature
from headrace.shards.dataset import Dataset
from headrace.shards.log.entry import Shard
from headrace.shards.tfrecord.scan import Block, scan

SAMPLE_ROWS = 3


def sample_rows(dataset: Dataset, shards: list[Shard]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    newest_first = sorted(shards, key=lambda each: (each.features_version, each.max_timestamp_ms or 0))[::-1]
    for shard in newest_first[:SAMPLE_ROWS]:
        if len(rows) < SAMPLE_ROWS and (reader := dataset.versions[shard.features_version].reader):
            with dataset.open(shard) as stream:
                blocks = scan(stream, shard.path, dataset.compression)
                payloads = list(
                    islice(chain.from_iterable(map(Block.payloads, blocks)), SAMPLE_ROWS - len(rows))
                )
            rows += _rows(read_examples(reader.features, payloads))
    return rows


def _rows(batch: Batch) -> list[dict[str, Any]]:
    columns = {feature.name: _nested(batch, feature) for feature in batch.features if not feature.is_mask}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]


def _nested(batch: Batch, feature: Feature) -> list[Any]:
    """One value for each row, with None wherever a mask is false."""

    def masked(values: list[Any], mask: str | None) -> list[Any]:
        present = batch.cells(mask).tolist() if mask else [True] * len(values)
        return [value if kept else None for value, kept in zip(values, present, strict=True)]

    column = batch[feature.name]
    nested = masked(list(map(_plain, column.values.tolist())), feature.mask)
    for level, splits in reversed(list(zip(feature.levels, column.row_splits, strict=True))):
        nested = masked([nested[start:end] for start, end in pairwise(splits.tolist())], level.mask)
    return nested


def _plain(value: bytes | float) -> str | float:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if math.isfinite(value) else str(value)
