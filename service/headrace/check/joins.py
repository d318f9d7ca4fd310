"""Checks the joins against the features of their inputs, and against their datasets."""

from collections.abc import Iterator
from contextlib import closing, suppress

from headrace.check.findings import Finding, TopicSample, failure
from headrace.config import Config
from headrace.errors import HeadraceError, NoDataset
from headrace.features.batch import Batch, Layout
from headrace.features.feature import FeatureSet
from headrace.joins.schema import JoinSchema, naming_join, with_time_of_rows
from headrace.shards.dataset import Dataset
from headrace.shards.row_times import RowTimes
from headrace.shards.writer.dataset import DatasetWriter
from headrace.text import counted


def check_joins(
    config: Config, features: dict[str, FeatureSet], has_store: bool
) -> Iterator[Finding | TopicSample]:
    """`features` has those of the topics, as far as they are known, and gains those of the joins."""
    for name in config.join_order:
        join = config.joins[name]
        if unknown := [each for each in join.inputs if each not in features]:
            yield Finding(
                "warning", name, f"it cannot be checked without the features of {', '.join(unknown)}"
            )
            continue
        try:
            features[name] = _features_of(config, name, features, has_store)
            yield Finding("ok", name, f"it joins {join.rows} to {' and '.join(join.others)}")
            yield TopicSample(Batch.blank(Layout(features[name])))
            yield from _sample_warnings(config, name)
            if has_store:
                yield from _time_warnings(config, name)
        except HeadraceError as error:
            yield failure(name, error)


def _features_of(config: Config, name: str, inputs: dict[str, FeatureSet], has_store: bool) -> FeatureSet:
    if not has_store:
        return JoinSchema(name, config, inputs).features
    output = config.required_output()
    with closing(DatasetWriter(output, name, with_time_of_rows(config, name), group="")) as writer:
        pinned = writer.pinned
        schema, rows = (
            JoinSchema(name, config, inputs, pinned.features if pinned else None),
            _dataset(config, config.joins[name].rows),
        )
        with naming_join(name):
            writer.check(schema.to_pin(pinned, rows.id if rows else ""))
    return schema.features


def _sample_warnings(config: Config, name: str) -> Iterator[Finding]:
    for other in config.joins[name].others:
        if (config.joins[other] if other in config.joins else config.topic(other)).sample:
            text = f"{other} has a `sample`, so rows will miss matches in it. Sample the join instead"
            yield Finding("warning", name, text)


def _time_warnings(config: Config, name: str) -> Iterator[Finding]:
    for source in config.joins[name].inputs:
        if (dataset := _dataset(config, source)) and (shards := dataset.shards()):
            time, times = config.topic(config.root_topic(source)).time, RowTimes(dataset)
            lacking = [each for each in shards if not times.are_stored(each)]
            if count := sum(time not in dataset.features_at(each.features_version) for each in lacking):
                text = f"{source} has {counted(count, 'shard')} whose rows have no time, and so match nothing"
                yield Finding("warning", name, text)


def _dataset(config: Config, name: str) -> Dataset | None:
    output = config.required_output()
    with suppress(NoDataset):
        return Dataset(output.dataset_location(name), output.options)
    return None
