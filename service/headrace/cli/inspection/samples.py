"""A few rows of the newest shards, as plain values."""

from itertools import chain, islice
from typing import Any

from headrace.cli.display.values import plain_values
from headrace.decode.example.stored import read_examples
from headrace.features.batch import Batch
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
    columns = {
        feature.name: plain_values(batch, feature) for feature in batch.features if not feature.is_mask
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]
