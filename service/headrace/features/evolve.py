"""What may change between two versions of a dataset's features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet

_REMEDY = "Restore the schema and settings, or write to a new output.path"


def extend(current: FeatureSet, proposed: FeatureSet) -> FeatureSet:
    """Return the dataset's next features, or raise ConfigError if `proposed` does more than add some.

    Existing features keep their defaults, because older shards are read with them.
    """
    for old in current:
        if old.name not in proposed:
            raise ConfigError(f"the dataset has the feature {old.name!r}, which is now missing. {_REMEDY}")
        if change := _describe_change(old, proposed[old.name]):
            raise ConfigError(f"the feature {old.name!r} {change}. {_REMEDY}")
    arrays = {level.name for level in current.levels}
    for new in proposed:
        if new.name not in current:
            _check_addition(new, arrays)
    return FeatureSet(
        replace(each, default=current[each.name].default) if each.name in current else each
        for each in proposed
    )


def same_features(first: FeatureSet, second: FeatureSet) -> bool:
    """Whether both give the same Examples. Order and the names in the schema do not count."""
    return set(first.names) == set(second.names) and not any(
        _describe_change(old, second[old.name]) for old in first
    )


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


def _check_addition(new: Feature, current_arrays: set[str]) -> None:
    if new.levels and new.levels[0].name in current_arrays:
        raise ConfigError(
            f"the feature {new.name!r} would be added inside the array {new.levels[0].name!r}, where older "
            "shards could not be aligned with it. Exclude it, or write to a new output.path"
        )
    if new.default is None:
        raise ConfigError(
            f"the feature {new.name!r} is new, and has no default for older shards to be read with. "
            "Give its field a default, exclude it, or write to a new output.path"
        )


def default_to_json(value: Any) -> Any:
    """Convert a decoded value to the JSON-safe form that `Feature.default` holds."""
    if isinstance(value, list):
        return [default_to_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def with_defaults(features: FeatureSet, by_source: Mapping[str, Any]) -> FeatureSet:
    """Give each feature its default from the schema, with its `fill` and `shape` overrides applied."""

    def default(feature: Feature) -> Any:
        if (value := by_source.get(feature.source)) is None:
            return None
        masks = [*(level.mask for level in feature.levels), feature.mask]
        try:
            return _apply_overrides(
                feature, value, [mask and by_source.get(features[mask].source) for mask in masks]
            )
        except _WrongLength:
            return None

    return FeatureSet(replace(feature, default=default(feature)) for feature in features)


class _WrongLength(Exception):
    """A default that a `shape` override does not allow."""


def _apply_overrides(feature: Feature, value: Any, present: Sequence[Any], depth: int = 0) -> Any:
    """Fill the nulls in a default, and check its lengths against the feature's shape.

    `present` has the value's part of the mask at this depth and each deeper one, or None where there is none.
    """
    here, *deeper = present
    if here is False:
        return null_value(feature, depth)
    if not deeper:
        return value
    if feature.levels[depth].size not in (None, len(value)):
        raise _WrongLength
    return [
        _apply_overrides(feature, item, [mask[index] if mask else None for mask in deeper], depth + 1)
        for index, item in enumerate(value)
    ]


def null_value(feature: Feature, depth: int = 0) -> Any:
    """What stands for a null at this depth, in the form of `Feature.default`."""
    if depth < len(feature.levels):
        return [null_value(feature, depth + 1)] * (feature.levels[depth].size or 0)
    if feature.dtype == DType.BYTES:
        return default_to_json(str(feature.fill or "").encode())
    return (False if feature.is_mask else 0) if feature.fill is None else feature.fill
