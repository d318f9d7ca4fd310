"""Runs the row steps on decoded rows. The service, the live readers and `message_decoder` all use it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from headrace.config import FeaturesConfig, RowSettings, SampleConfig
from headrace.errors import ConfigError, Fault, Reason, SchemaError
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.feature import Feature, FeatureSet
from headrace.features.gather import join_columns, reorder
from headrace.features.overrides import Overrides, message_faults
from headrace.features.row_time import own_times_ms, time_feature
from headrace.features.select import (
    ADDED_PREFIX,
    WEIGHT,
    array_fits,
    is_added,
    select_features,
    without_names,
)
from headrace.features.splits import HashShares
from headrace.kernels.jit import Flags
from headrace.text import printable

if TYPE_CHECKING:  # DuckDB and pyarrow are loaded only where there is an expression.
    from headrace.steps.expression import Expression
    from headrace.steps.query import Results, RowQuery


DROP_CAUSES = "where", "sample", "unlabelled", "expired", "erased"
"""The names under which dropped rows are counted.

Only a join has the last three: for a label that cannot be known, and for rows that went before it read them.
"""
WHERE, SAMPLE, UNLABELLED, EXPIRED, ERASED = DROP_CAUSES
DROPPING_STEPS = WHERE, SAMPLE

_SAMPLE_WHERE = "sample.where"
_KEPT_SHARE = 0
_FAILURE = "fails on its values, as a cast or an overflow can. To get null there, wrap it in try(...)"
_UNCAUGHT_FAILURE = "fails on its values in a way that try(...) does not catch, as an unknown time zone does"


class RowSteps:
    """The steps of some settings, before their features are known. Each error starts with its key."""

    def __init__(self, settings: RowSettings, source: str, hash_prefix: bytes = b"sample") -> None:
        """`source` starts a warning. Samples with different prefixes are independent."""
        self.settings, self._source, self._hash_prefix = settings, source, hash_prefix
        conditions = {WHERE: settings.where, _SAMPLE_WHERE: settings.sample and settings.sample.where}
        self.adds = {
            name: _parse(f"features.add.{name}", text) for name, text in settings.features.add.items()
        }
        self.conditions = [_parse(key, text) for key, text in conditions.items() if text]

    @property
    def used_names(self) -> set[str]:
        """In lower case. A feature with such a name is decoded even if the settings leave it out."""
        expressions, sample = [*self.adds.values(), *self.conditions], self.settings.sample
        names = {
            ".".join(parts[:count]) for each in expressions for parts in each.names for count in (1, None)
        }
        return {name.lower() for name in (*names, *([sample.by] if sample else []))}

    def input_settings(self, available: FeatureSet) -> FeaturesConfig:
        """`features`, less what it says of added features. Where a name is both, it means the schema's."""
        config, own = self.settings.features, self._own_names(available)
        own |= {each for each in (*config.include, *config.exclude) if self._matches_own(each, available)}
        has_only_added = config.include and own.issuperset(config.include)
        config = without_names(config, own)
        return config.model_copy(update={"include": (), "exclude": ("*",)}) if has_only_added else config

    def without_displaced(self, available: FeatureSet, pinned: FeatureSet) -> FeatureSet:
        """Less any field that has come later with the name of a dataset's added feature, which keeps it."""
        used, displaced = set[str](), set[str]()
        for name, expression in self.adds.items():
            used |= _names_in(expression)
            is_replaced = name.lower() in used or any(
                map(partial(fnmatchcase, name), self.settings.features.exclude)
            )
            if name in available and name in pinned and is_added(pinned[name]) and not is_replaced:
                displaced |= {name, *available.masks_around(available[name])}
        return available.subset(set(available.names) - displaced) if displaced else available

    def bind(self, available: FeatureSet, selected: FeatureSet, has_weight: bool = False) -> "BoundSteps":
        """`selected` is what `input_settings` choose, with the hidden ones. Raises ConfigError.

        With `has_weight` the rows get a weight even if there is no sample, since earlier rows need theirs.
        """
        query, added, sample, shares = None, FeatureSet(()), self.settings.sample, None
        if self.adds or self.conditions:
            from headrace.steps.query import RowQuery

            query = RowQuery(self._source, selected, self.adds, self.conditions)
            added = self._with_settings(query.added, available)
        overrides = self.settings.features.overrides
        fits = array_fits(
            added, {name: overrides[name] for name in self._own_names(available) & overrides.keys()}
        )
        used = query.inputs.names if query else []
        if sample:
            among = added if sample.by in added else selected
            shares = HashShares("sample.by", sample.by, among, [sample.keep], self._hash_prefix)
            used += [sample.by] if among is selected and sample.by in selected else []
        features = _kept_features([*selected, *added], has_weight or sample is not None)
        time = time_feature(features, self.settings.time) if self.settings.time else None
        return BoundSteps(query, added, sample, shares, time, selected.subset(used), features, fits)

    def for_serving(self, bound: "BoundSteps", wanted: FeatureSet) -> "BoundSteps":
        """With no step that drops a row, and only the expressions that the wanted features need."""
        needed, used = {self._add_of(each) for each in wanted}, set[str]()
        for name, expression in reversed(self.adds.items()):
            if name in needed or name.lower() in used:
                needed.add(name)
                used |= _names_in(expression)
        query, inputs = None, FeatureSet(())
        if adds := {name: each for name, each in self.adds.items() if name in needed}:
            from headrace.steps.query import RowQuery

            query = RowQuery(self._source, bound.inputs, adds, [])
            inputs = query.inputs
        added = FeatureSet(each for each in bound.added if self._add_of(each) in adds)
        return BoundSteps(query, added, None, None, None, inputs, wanted, bound.fits)

    def derived_from(self, names: Iterable[str], features: FeatureSet) -> set[str]:
        """The added ones among the features whose expressions use any of these, at whatever remove."""
        used, adds = {name.lower() for name in names}, set[str | None]()
        for name, expression in self.adds.items():
            if used & _names_in(expression):
                used.add(name.lower())
                adds.add(name)
            else:
                used.discard(name.lower())
        return {each.name for each in features if self._add_of(each) in adds}

    def _add_of(self, feature: Feature) -> str | None:
        """The key of `features.add` that gives it."""
        if not is_added(feature):
            return None
        is_array = bool(feature.levels)
        return feature.levels[0].name if is_array else feature.name.removesuffix("-present" * feature.is_mask)

    def _own_names(self, available: FeatureSet) -> set[str]:
        return {name for name in self.adds if name not in available}

    def _matches_own(self, glob: str, available: FeatureSet) -> list[str]:
        """A glob is for added features only if it matches none of the schema's."""
        names = [name for name in self._own_names(available) if name == glob or fnmatchcase(name, glob)]
        return [] if names and any(fnmatchcase(name, glob) for name in available.names) else names

    def _with_settings(self, added: FeatureSet, available: FeatureSet) -> FeatureSet:
        config, own = self.settings.features, self._own_names(available)
        overrides = {name: each for name, each in config.overrides.items() if name in own}
        if renamed := next((name for name, each in overrides.items() if each.name), None):
            raise ConfigError(f"features.overrides.{renamed}.name: name an added feature under features.add")
        exclude = tuple(name for each in config.exclude for name in self._matches_own(each, available))
        settings = config.model_copy(update={"include": (), "metadata": (), "headers": ()})
        settings = settings.model_copy(update={"exclude": exclude, "overrides": overrides})
        names = {name.lower() for name in self.adds}
        return FeatureSet(map(_as_added, select_features(added, settings, for_steps=names)))


@dataclass(frozen=True)
class BoundSteps:
    """The steps for one schema."""

    query: "RowQuery | None"
    added: FeatureSet
    sample: SampleConfig | None
    shares: HashShares | None
    time: Feature | None
    inputs: FeatureSet
    """What the steps read."""
    features: FeatureSet
    """What the rows have afterwards."""
    fits: Mapping[str, str] = field(default_factory=dict)
    """By source, for the added arrays."""


class StepRunner:
    """Gives rows the `wanted` features, of those that the steps can give. One thread uses it at a time."""

    def __init__(self, steps: BoundSteps, wanted: FeatureSet, has_weight: bool = False) -> None:
        """With `has_weight`, the rows come with a weight, which a sample then multiplies."""
        self._steps, self._has_weight, self.layout = steps, has_weight, Layout(wanted)
        own = FeatureSet(filter(is_added, wanted))
        kept = [each for each in wanted if each.name not in own and (has_weight or each != WEIGHT)]
        self._kept, self._added = Layout(FeatureSet(kept)), Layout(own)
        all_added = FeatureSet((own if each.name in own else steps.added)[each.name] for each in steps.added)
        self._overrides = Overrides(steps.query.added if steps.query else all_added, all_added, steps.fits)
        self.inputs = FeatureSet(
            [*kept, *(each for each in steps.inputs if each.name not in self._kept.features)]
        )
        """What the rows must come with."""

    def run(self, decoded: Decoded) -> Decoded:
        results = self._steps.query.run(decoded.batch) if self._steps.query else None
        added, bad_rows = self._overrides.apply(results.added) if results else (None, {})
        holds, everywhere = results.holds if results else {}, np.ones(len(decoded.batch), np.bool_)
        passes, is_good, faults = holds.get(WHERE, everywhere), everywhere, decoded.faults
        if results and (results.fails or bad_rows):
            faults = _with_failures(decoded, results, passes, bad_rows)
            is_good = ~np.isin(decoded.row_messages, list(faults))
        is_sampled = holds.get(_SAMPLE_WHERE, everywhere)
        is_left_out = is_sampled & self._draw_out(decoded, added)
        dropped = {WHERE: is_good & ~passes, SAMPLE: is_good & passes & is_left_out}
        rows = np.flatnonzero(is_good & passes & ~is_left_out)

        batch = self._assemble(decoded.batch, added, is_sampled)
        batch, time = batch if len(rows) == len(batch) else reorder(batch, rows), self._steps.time
        return replace(
            decoded,
            batch=batch,
            row_messages=decoded.row_messages[rows],
            faults=faults,
            dropped={step: decoded.row_messages[each] for step, each in dropped.items() if each.any()},
            own_times_ms=own_times_ms(batch, time) if time and time.name in batch.features else None,
        )

    def _draw_out(self, decoded: Decoded, added: Batch | None) -> Flags:
        """The rows that the sample would leave out, if they met its `where`."""
        sample, shares = self._steps.sample, self._steps.shares
        if sample is None or shares is None:
            return np.zeros(len(decoded.batch), np.bool_)
        rows = replace(decoded, batch=added) if added is not None and sample.by in added.features else decoded
        return np.asarray(shares.assign(rows) != _KEPT_SHARE)

    def _assemble(self, inputs: Batch, added: Batch | None, is_sampled: Flags) -> Batch:
        if self._kept.features == self.layout.features:
            batch = inputs.select(self.layout)
        else:
            parts = [inputs.select(self._kept), *([] if added is None else [added.select(self._added)])]
            batch = join_columns(self.layout, parts)
        if WEIGHT.name in batch.features and batch.features[WEIGHT.name] == WEIGHT:
            weights, keep = batch.cells(WEIGHT.name), self._steps.sample.keep if self._steps.sample else 1
            weights[:] = np.where(is_sampled, 1 / keep, 1) * (weights if self._has_weight else 1)
        return batch


def _parse(key: str, text: str) -> "Expression":
    from headrace.steps.expression import parse_expression

    return parse_expression(key, text)


def _names_in(expression: "Expression") -> set[str]:
    return {parts[0].lower() for parts in expression.names}


def _as_added(feature: Feature) -> Feature:
    levels = tuple(replace(each, source=ADDED_PREFIX + each.source) for each in feature.levels)
    return replace(feature, source=ADDED_PREFIX + feature.source, levels=levels)


def _kept_features(features: Iterable[Feature], has_weight: bool) -> FeatureSet:
    kept = [each for each in features if not each.hidden]
    try:
        return FeatureSet([*kept, *([WEIGHT] if has_weight and WEIGHT not in kept else [])])
    except SchemaError as clash:
        raise ConfigError(f"features: {clash}. Rename one, or exclude the schema's") from None


def _with_failures(
    decoded: Decoded, results: "Results", passes: Flags, bad_rows: Mapping[int, Fault]
) -> dict[int, Fault]:
    """One failing row makes its whole message bad. A row that `where` drops never reaches the sample."""
    faults: dict[int, Fault] = {}
    for key, rows in results.fails.items():
        failure = _UNCAUGHT_FAILURE if key in results.uncaught else _FAILURE
        fault = Fault(Reason.FAILED_EXPRESSION, f"{printable(key)} {failure}")
        messages = decoded.row_messages[rows & passes if key == _SAMPLE_WHERE else rows]
        faults = dict.fromkeys(messages.tolist(), fault) | faults
    return dict(sorted((message_faults(decoded, bad_rows) | faults | decoded.faults).items()))
