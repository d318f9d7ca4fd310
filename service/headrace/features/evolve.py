"""What may change between two versions of a dataset's features."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.select import is_from_kafka
from headrace.features.time_text import INVALID, read_millis

_REMEDY = "Restore the schema and settings, or write to a new output.path"


def extend(
    current: FeatureSet, proposed: FeatureSet, *, evolves: bool = False, excluded: Collection[str] = ()
) -> FeatureSet:
    """Return the dataset's next features, or raise ConfigError if older shards cannot be read as `proposed`.

    Features may be added, and those in `excluded` may go. If it `evolves`, masks may be added too, and
    features inside arrays. Existing features keep their defaults, because older shards are read with them.
    """
    for old in current:
        if old.name in proposed:
            check_unchanged(old, current, proposed, evolves)
        elif old.name not in excluded:
            raise ConfigError(
                f"the dataset has the feature {old.name!r}, which is now missing. Restore the schema and "
                "settings, or write to a new output.path. If its field was dropped, set `evolve: true`"
            )
    arrays = {level.name for level in current.levels}
    for new in proposed:
        if new.name not in current:
            _check_addition(new, arrays, evolves)
    return FeatureSet(
        replace(each, default=current[each.name].default, default_depth=current[each.name].default_depth)
        if each.name in current
        else each
        for each in proposed
    )


def only_adds(older: FeatureSet, newer: FeatureSet) -> bool:
    """Whether the first release could have made this change, and so can read across it."""
    is_kept = all(old.name in newer and not _describe_change(old, newer[old.name]) for old in older)
    return is_kept and not any(feature.default_depth for feature in newer)


def same_features(first: FeatureSet, second: FeatureSet) -> bool:
    """Whether both give the same Examples. Order and the names in the schema do not count."""
    return set(first.names) == set(second.names) and not any(
        _describe_change(old, second[old.name]) for old in first
    )


def check_unchanged(old: Feature, older: FeatureSet, proposed: FeatureSet, may_gain_masks: bool) -> None:
    new = proposed[old.name]
    if not (change := _describe_change(old, new)):
        return
    keeps_masks = older.masks_around(old) <= proposed.masks_around(new)
    only_gains_masks = keeps_masks and not _describe_change(_unmasked(old), _unmasked(new))
    if not (only_gains_masks and may_gain_masks):
        remedy = f"Set `evolve: true`, or {_REMEDY.lower()}" if only_gains_masks else _REMEDY
        raise ConfigError(f"the feature {old.name!r} {change}. {remedy}")


def _unmasked(feature: Feature) -> Feature:
    levels = tuple(replace(level, mask=None) for level in feature.levels)
    return replace(feature, mask=None, nullable=False, levels=levels)


def _describe_change(old: Feature, new: Feature) -> str | None:
    if old.type_text != new.type_text:
        return f"is {old.type_text} in the dataset and would become {new.type_text}"
    if old.fill != new.fill:
        return f"has fill {old.fill!r} in the dataset and would get {new.fill!r}"
    if _nesting(old) != _nesting(new):
        return "would move to another array, or under another mask"
    return None


def _nesting(feature: Feature) -> object:
    return feature.mask, [replace(level, source="") for level in feature.levels]


def _check_addition(new: Feature, current_arrays: set[str], evolves: bool) -> None:
    if new.levels and new.levels[0].name in current_arrays and not evolves:
        raise ConfigError(
            f"the feature {new.name!r} would be added inside the array {new.levels[0].name!r}, which only "
            "`evolve: true` does. Set that, exclude the feature, or write to a new output.path"
        )
    if new.default is None:
        remedy = (
            "Exclude it"
            if evolves
            else "Set `evolve: true`, give its field a default in `schema`, exclude it"
        )
        if is_from_kafka(new):
            remedy = "Take it out of the settings"
        raise ConfigError(
            f"the feature {new.name!r} is new, and has no default for older shards to be read with. "
            f"{remedy}, or write to a new output.path"
        )


def default_to_json(value: Any) -> Any:
    """Convert a decoded value to the JSON-safe form that `Feature.default` holds."""
    if isinstance(value, list):
        return [default_to_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def with_defaults(
    features: FeatureSet,
    by_source: Mapping[str, Any],
    current: FeatureSet,
    fits: Mapping[str, str] | None = None,
) -> FeatureSet:
    """Give each feature that is not `current` its default from the schema, after its overrides."""
    had = features.subset(name for name in features.names if name in current)
    by_source = {**by_source, **{each.source: True for each in had if each.name not in current}}

    def with_default(feature: Feature) -> Feature:
        if feature.name in current or (value := by_source.get(feature.source)) is None:
            return feature
        depth = sum(level in had.levels for level in feature.levels)
        if value == [] and depth == len(feature.levels):
            value = null_value(replace(feature, fill=None), depth)
        masks = [*(level.mask for level in feature.levels), feature.mask][depth:]
        present = [mask and by_source.get(features[mask].source) for mask in masks]
        try:
            return replace(
                feature,
                default=_apply_overrides(feature, value, present, fits or {}, depth),
                default_depth=depth,
            )
        except _BadDefault:
            return feature

    return FeatureSet(map(with_default, features))


class _BadDefault(Exception):
    """A default that `shape` or `dtype: timestamp` does not allow."""


def _apply_overrides(
    feature: Feature, value: Any, present: Sequence[Any], fits: Mapping[str, str], depth: int
) -> Any:
    """Fill the nulls in a default, read its times, and give it the feature's shape.

    `present` has the value's part of the mask at this depth and each deeper one, or None where there is none.
    """
    here, *deeper = present
    if here is False:
        return null_value(feature, depth)
    if not deeper:
        return (
            _as_millis(feature, value) if feature.dtype == DType.INT64 and isinstance(value, str) else value
        )
    level, indexes = feature.levels[depth], range(len(value))
    size = level.size or len(value)
    if size != len(value) and level.source not in fits:
        raise _BadDefault
    items = [
        _apply_overrides(
            feature,
            value[index],
            [mask[index] if isinstance(mask, list) and mask else None for mask in deeper],
            fits,
            depth + 1,
        )
        for index in (indexes[-size:] if fits.get(level.source) == "last" else indexes[:size])
    ]
    return items + [null_value(feature, depth + 1)] * (size - len(items))


def _as_millis(feature: Feature, text: str) -> Any:
    """Empty text is how Protobuf and many Avro schemas say that there is none."""
    if not text:
        return null_value(feature, len(feature.levels))
    (millis,) = read_millis(text.encode("latin-1"), np.array([[0, len(text)]])).tolist()
    if millis == INVALID:
        raise _BadDefault
    return millis


def null_value(feature: Feature, depth: int = 0) -> Any:
    """What stands for a null at this depth, in the form of `Feature.default`."""
    if depth < len(feature.levels):
        return [null_value(feature, depth + 1)] * (feature.levels[depth].size or 0)
    if feature.dtype == DType.BYTES:
        return default_to_json(str(feature.fill or "").encode())
    return (False if feature.is_mask else 0) if feature.fill is None else feature.fill
