"""The features of a join, and how a row and its matches become them. The service and serving share it."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.config import Config, JoinConfig
from headrace.decode.format import null_default
from headrace.errors import ConfigError, Fault, SchemaError
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.evolve import with_defaults
from headrace.features.feature import JOIN_FORMAT, DType, Feature, FeatureSet, Level, ReaderSchema
from headrace.features.gather import gather, join_columns, null_rows
from headrace.features.map_keys import origin_of, with_keys
from headrace.features.overrides import Overrides, without_bad_rows
from headrace.features.select import (
    LABEL_PREFIX,
    METADATA_PREFIX,
    WEIGHT,
    array_fits,
    is_added,
    select_features,
)
from headrace.features.splits import BY_KEY, BY_OFFSET, Splitter
from headrace.joins.keys import check_key
from headrace.kernels.jit import Ints, as_bytes
from headrace.messages import NO_EPOCH, Messages
from headrace.steps.row_steps import RowSteps, StepRunner

NO_MATCH = -1

_OPERATION, _DELETE = "cdc-op", ord("d")
_KAFKA_TIME = f"{METADATA_PREFIX}timestamp"


class Matches(NamedTuple):
    """Of some rows, in one label or lookup."""

    batch: Batch
    rows: Ints
    """For each row, its match in the batch, or NO_MATCH."""
    counts: Ints

    def of(self, rows: Ints) -> "Matches":
        return Matches(self.batch, self.rows[rows], self.counts[rows])


def with_time_of_rows(config: Config, name: str) -> JoinConfig:
    """As a join's dataset records its settings."""
    return config.joins[name].model_copy(update={"time": config.topic(config.root_topic(name)).time})


@contextmanager
def naming_join(name: str, separator: str = ": ") -> Iterator[None]:
    """With the separator ".", an error must start with a key of the join."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"joins.{name}{separator}{error}") from None


class JoinSchema:
    """One thread uses it at a time."""

    def __init__(
        self,
        name: str,
        config: Config,
        inputs: Mapping[str, FeatureSet],
        pinned: FeatureSet | None = None,
        served: Collection[str] | None = None,
    ) -> None:
        """Raises ConfigError. `pinned` is what the join's dataset has so far.

        With `served`, it gives only those features, and drops no row.
        """
        self._config, self._pinned = config.joins[name], pinned or FeatureSet(())
        self._inputs, join = inputs, self._config
        by = [each.by for each in (join.sample, join.splits) if each and served is None]
        self._identifiers = {BY_KEY, BY_OFFSET}.intersection(by)
        with naming_join(name, "."):
            for source in join.inputs:
                _check_time(source, config, inputs[source])
            for other, each in join.others.items():
                kind = "labels" if other in join.labels else "lookups"
                check_key(f"{kind}.{other}.key", each.key, (join.rows, other), inputs)
            self._available = self._all_features()
            # Its sample is independent of any that the rows went through, or the weights would be wrong.
            self._steps = RowSteps(join, name, hash_prefix=f"sample of {name}".encode())
            self._bind(served)
            if served is None:
                self._check_identifiers()
        self.features = self._with_stored_sources(self._runner.layout.features)
        time = with_time_of_rows(config, name).time
        self.time = self.features[time] if time and time in self.features else None
        if time in join.features.overrides or (self.time and is_added(self.time)):
            raise ConfigError(f"joins.{name}.features: {time!r} is the rows' time, and cannot be changed")

    def to_pin(self, pinned: ReaderSchema | None, rows_id: str) -> ReaderSchema:
        """`rows_id` is that of the rows' dataset."""
        text = json.dumps({"rows_dataset_id": rows_id})
        if pinned and pinned.format == JOIN_FORMAT and pinned.text != text:
            raise ConfigError(
                f"{self._config.rows} is not the dataset that was joined so far, so its "
                "rows could be doubled. Delete the join's dataset too, or give the join a new name"
            )
        excluded = frozenset(self._pinned.names) - set(self.features.names)
        return ReaderSchema(JOIN_FORMAT, text, False, self.features, excluded=excluded)

    def given_by(self, other: str) -> list[str]:
        """The names that a label or a lookup brings, before the join's own settings apply."""
        return [each.name for each in self._features_of(other)]

    def derived_from(self, names: Iterable[str]) -> set[str]:
        """The features that come from any of these, which are named as in `given_by`."""
        names, features = set(names), self._runner.layout.features
        own = {each.name for each in self._selected.features if origin_of(each) in names}
        kept = {each.name for each in features if each.name in own and not is_added(each)}
        return kept | self._steps.derived_from(own, features)

    def prepared(self, name: str, found: Matches) -> Matches:
        """A delete is no match. The batch gains a last row of nulls, which NO_MATCH picks."""
        batch, rows, counts = found
        if name in self._config.lookups and _OPERATION in batch.features:
            starts, lengths = batch.cells(_OPERATION).T
            deletes = np.flatnonzero(lengths == 1)
            deletes = deletes[as_bytes(batch.heap)[starts[deletes]] == _DELETE]
            rows = np.where(np.isin(rows, deletes), NO_MATCH, rows)
        null = null_rows(batch.layout, 1)
        return Matches(gather([(batch, np.arange(len(batch))), (null, np.arange(1))]), rows, counts)

    def as_messages(self, rows: Batch, partition: int, numbers: Ints, times_ms: Ints) -> Decoded:
        """Each row stands for a message with no value, so that the row steps and the writer can take it."""

        def same(value: Any) -> Any:
            return np.broadcast_to(np.array(value), len(rows))

        offsets = rows.cells(BY_OFFSET) if BY_OFFSET in self._identifiers else numbers
        keys = same(None)
        if BY_KEY in self._identifiers:
            keys = np.where(rows.nulls(rows.features[BY_KEY]), keys, rows[BY_KEY].values)
        place = same(partition), offsets, times_ms, same(NO_EPOCH)
        messages = Messages(b"", same(0), same(0), same(True), *place, keys, same(None))
        return Decoded(messages, rows, np.arange(len(rows)), {}, [], same(0))

    def join(self, rows: Decoded, matches: Mapping[str, Matches]) -> Decoded:
        """The matches are `prepared`. The result has the `features`, but not their stored sources."""
        batch, bad_rows = self._side_by_side(rows.batch, matches), dict[int, Fault]()
        if self._overrides:
            batch, bad_rows = self._overrides.apply(batch)
        batch = replace(batch, layout=self._selected) if self._overrides else batch.select(self._selected)
        return self._runner.run(without_bad_rows(replace(rows, batch=batch), bad_rows))

    def _side_by_side(self, rows: Batch, matches: Mapping[str, Matches]) -> Batch:
        others = {}
        for name, each in matches.items():
            matched = gather([(each.batch, each.rows % len(each.batch))])
            others[name] = replace(matched, layout=self._prefixed_layouts[name])
        batch = join_columns(self._assembled, [rows, *others.values()])
        for name, each in matches.items():
            is_matched = each.rows != NO_MATCH
            for mask, inner in self._row_masks[name].items():
                batch.cells(mask)[:] = others[name].cells(inner) if inner else is_matched
            for feature, values in ((name, is_matched), (f"{name}-count", each.counts)):
                if name in self._config.labels and feature in batch.features:
                    batch.cells(feature)[:] = values
        return batch

    def _features_of(self, other: str) -> list[Feature]:
        names = (other, f"{other}-count") if other in self._config.labels else ()
        return [*(Feature(each, each, DType.INT64) for each in names), *_nullable(other, self._inputs[other])]

    def _all_features(self) -> FeatureSet:
        """Each has its name for its source, as in a schema."""
        rows = map(_as_in_schema, self._inputs[self._config.rows])
        try:
            return FeatureSet(
                [*rows, *(each for name in self._config.others for each in self._features_of(name))]
            )
        except SchemaError as clash:
            raise ConfigError(
                f"rows: {clash}. Rename it in {self._config.rows}, or exclude it there"
            ) from None

    def _bind(self, served: Collection[str] | None) -> None:
        available = with_keys(self._available, self._config.features.overrides, of_records=False)
        settings = self._steps.input_settings(available)
        has_weight = WEIGHT in list(self._inputs[self._config.rows])
        if has_weight and settings.include:
            settings = settings.model_copy(update={"include": (*settings.include, WEIGHT.name)})
        chosen = select_features(available, settings, available, for_steps=self._steps.used_names)
        sizes = {each.source: each.size for each in available.levels}
        chosen = FeatureSet(_with_sizes(each, sizes) for each in chosen)
        has_weight &= WEIGHT.name in chosen and not chosen[WEIGHT.name].hidden

        def for_steps(features: FeatureSet) -> FeatureSet:
            return FeatureSet(
                WEIGHT if has_weight and each.name == WEIGHT.name else each for each in features
            )

        bound = self._steps.bind(available, for_steps(chosen), has_weight=WEIGHT in list(self._pinned))
        if served is not None:
            bound = self._steps.for_serving(bound, bound.features.subset(served))
        self._runner = StepRunner(bound, bound.features, has_weight)
        chosen = chosen.subset(self._runner.inputs.names)
        self._selected = Layout(for_steps(chosen))
        overrides = Overrides(self._available, chosen, array_fits(available, settings.overrides))
        has_fills = any(each.fill is not None for each in chosen)
        self._overrides = overrides if settings.overrides or has_fills else None
        self._assembled = Layout(self._available.subset(each.source for each in overrides.inputs))
        self._plan_reading(self._assembled.features)

    def _plan_reading(self, needed: FeatureSet) -> None:
        join, rows = self._config, self._inputs[self._config.rows]
        self.from_rows = rows.subset(
            each for each in rows.names if each in needed or each in self._identifiers
        )
        self.from_others: dict[str, FeatureSet] = {}
        self._prefixed_layouts: dict[str, Layout] = {}
        self._row_masks: dict[str, dict[str, str | None]] = {}
        for name in join.others:
            theirs = self._inputs[name]
            values = [each for each in theirs if _is_kept(each) and f"{name}.{each.name}" in needed]
            names = [*(each.name for each in values), *({_OPERATION} & set(theirs.names))]
            masked = [each for each in theirs if _is_kept(each) and _row_mask(name, each) in needed]
            outer = [each.row_mask for each in masked if each.row_mask]
            self.from_others[name] = read = theirs.subset([*names, *outer])
            self._prefixed_layouts[name] = Layout(FeatureSet(_prefixed(name, each) for each in read))
            self._row_masks[name] = {
                _row_mask(name, each): each.row_mask and f"{name}.{each.row_mask}" for each in masked
            }

    def _check_identifiers(self) -> None:
        join, rows = self._config, self._inputs[self._config.rows]
        for key, setting in (("sample", join.sample), ("splits", join.splits)):
            if setting and setting.by in self._identifiers and setting.by not in rows:
                raise ConfigError(
                    f"{key}.by: a join sees only what is stored, and {join.rows} has no feature "
                    f"{setting.by}. Set `by` to a feature that identifies a row or an entity"
                )
        if join.splits:
            Splitter(join.splits, self._runner.layout.features)

    def _with_stored_sources(self, features: FeatureSet) -> FeatureSet:
        """Readers know by its source a feature that would give a label away, and Kafka's time."""
        rows, labels = self._inputs[self._config.rows], reversed(self._config.labels)
        label_of = {name: label for label in labels for name in self.derived_from(self.given_by(label))}

        def source(feature: Feature) -> str:
            if label := label_of.get(feature.name):
                return f"{LABEL_PREFIX}{label}" + (f":{feature.name}" if feature.source != label else "")
            inherited = rows[feature.source].source if feature.source in rows else ""
            is_marked = inherited == _KAFKA_TIME or inherited.startswith(LABEL_PREFIX)
            return inherited if is_marked else feature.source

        features = with_defaults(features, dict(self._defaults(features)), self._pinned)
        return FeatureSet(replace(each, source=source(each), exact=False) for each in features)

    def _defaults(self, features: FeatureSet) -> Iterator[tuple[str, Any]]:
        """By source, for rows that were joined before: null where that can be, or else the input's own."""
        for feature in features:
            mask = feature.name if feature.is_mask and not feature.levels else feature.row_mask
            given = self._available[feature.source].default if feature.source in self._available else None
            if given is not None or feature == WEIGHT:
                yield feature.source, WEIGHT.default if given is None else given
            elif mask and mask not in self._pinned:
                yield feature.source, null_default(feature)


def _check_time(name: str, config: Config, features: FeatureSet) -> None:
    topic = config.root_topic(name)
    time = config.topic(topic).time
    if time not in features if time else all(each.source != _KAFKA_TIME for each in features):
        raise ConfigError(f"rows: {name} must keep the feature {time or _KAFKA_TIME!r}, which is its time")
    if name in config.topics and config.topic(name).envelope == "debezium" and _OPERATION not in features:
        raise ConfigError(f"lookups: {name} must keep the feature {_OPERATION!r}, which marks its deletes")


def _as_in_schema(feature: Feature) -> Feature:
    levels = tuple(replace(each, source=each.name) for each in feature.levels)
    return replace(feature, source=feature.name, levels=levels, exact=True, lookup=None)


def _with_sizes(feature: Feature, sizes: Mapping[str, int | None]) -> Feature:
    levels = tuple(replace(each, size=each.size or sizes.get(each.source)) for each in feature.levels)
    return replace(feature, levels=levels)


def _prefixed(name: str, feature: Feature) -> Feature:
    def inside(inner: str | None) -> Any:
        return inner and f"{name}.{inner}"

    levels = tuple(
        Level(inside(each.name), inside(each.name), inside(each.mask), each.size) for each in feature.levels
    )
    return _as_in_schema(
        replace(feature, name=inside(feature.name), levels=levels, mask=inside(feature.mask))
    )


def _is_kept(feature: Feature) -> bool:
    """Each value or array gets a mask of its own, in place of those outside any array."""
    return bool(feature.levels) or not feature.is_mask


def _row_mask(name: str, feature: Feature) -> str:
    return f"{name}.{feature.levels[0].name if feature.levels else feature.name}-present"


def _nullable(name: str, features: FeatureSet) -> Iterator[Feature]:
    """Under the name, and null where there is no match. They stay the same if the input's gain masks."""
    masks: set[str] = set()
    for feature in filter(_is_kept, features):
        mask, own = _row_mask(name, feature), _prefixed(name, feature)
        if mask not in masks:
            masks.add(mask)
            yield Feature(mask, mask, DType.BOOL, is_mask=True)
        own = own if own.default_depth else replace(own, default=None)
        if own.levels:
            yield replace(own, levels=(replace(own.levels[0], mask=mask), *own.levels[1:]))
        else:
            yield replace(own, mask=mask, nullable=True)
