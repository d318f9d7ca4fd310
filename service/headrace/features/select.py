"""Applies a topic's `features` settings to the features that its schema gives."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, get_args

import numpy as np

from headrace.config import FeaturesConfig, Override
from headrace.config.topic import MetadataName
from headrace.errors import ConfigError, SchemaError
from headrace.features.feature import WHOLE_NUMBERS, DType, Feature, FeatureSet, Level, LogicalType
from headrace.features.map_keys import missing_keys, not_a_map
from headrace.features.naming import FieldPath
from headrace.text import counted, did_you_mean

METADATA_PREFIX = "kafka-"
METADATA_TYPES = {f"{METADATA_PREFIX}timestamp": LogicalType.TIMESTAMP_MILLIS}
KEY_PREFIX, HEADER_PREFIX = f"{METADATA_PREFIX}key.", f"{METADATA_PREFIX}header."
ADDED_PREFIX = "added:"
"""Of the source of each feature that an expression adds."""
LABEL_PREFIX = "label:"
"""A join's label has the source `label:<name>`, and the features that come with it `label:<name>:...`."""
WEIGHT = Feature("sample-weight", "sample.keep", DType.FLOAT32, default=1.0)

_KEY = FieldPath(f"{METADATA_PREFIX}key")
KEY_MASK = _KEY.mask_feature()
_NO_OVERRIDE = Override()
_METADATA = (*(METADATA_PREFIX + name for name in get_args(MetadataName)), KEY_MASK.source)


def is_from_kafka(feature: Feature) -> bool:
    """Whether it comes from a message's metadata, key or headers."""
    return feature.source in _METADATA or feature.source.startswith((KEY_PREFIX, HEADER_PREFIX))


def is_added(feature: Feature) -> bool:
    return feature.source == ADDED_PREFIX + feature.name


def is_from_steps(feature: Feature) -> bool:
    return is_added(feature) or feature == WEIGHT


def is_text_from_kafka(feature: Feature, has_text_key: bool) -> bool:
    return feature.source.startswith(HEADER_PREFIX) or (has_text_key and feature.source == _KEY.name)


def key_features(available: FeatureSet) -> FeatureSet:
    """A key schema's features under `kafka-key.`, and under the mask that says whether there is a key."""

    def masked(mask: str | None, is_outermost: bool) -> str | None:
        return KEY_PREFIX + mask if mask else KEY_MASK.name if is_outermost else None

    def inside(feature: Feature) -> Feature:
        levels = tuple(
            Level(KEY_PREFIX + level.name, KEY_PREFIX + level.source, masked(level.mask, depth == 0))
            for depth, level in enumerate(feature.levels)
        )
        name, mask = KEY_PREFIX + feature.name, masked(feature.mask, not levels)
        return replace(feature, name=name, source=name, levels=levels, mask=mask)

    return FeatureSet([KEY_MASK, *map(inside, available)])


def select_features(
    available: FeatureSet,
    config: FeaturesConfig,
    opted_in: Container[str] = (),
    has_text_key: bool = False,
    for_steps: Container[str] = (),
) -> FeatureSet:
    """Return a dataset's features. They have the types of an Example, except that masks are booleans.

    Of the `opt_in` features, it takes those in `opted_in` and those that `include` names. Those that it
    would leave out, and whose names in lower case are in `for_steps`, it takes as `hidden` ones.

    Where an override has `keys`, `available` is what `with_keys` gives.
    """
    config = _with_globs_for_keys(available, config)
    unwanted = _opt_in_masks(available) - _asked_for(available, config.include)
    available = without_masks(available, {name for name in unwanted if name not in opted_in})
    included = _included(available, config.include, config.exclude, opted_in)
    kept = list(dict.fromkeys([*included, *_metadata_features(config, has_text_key)]))
    if config.exclude and not kept and not config.add:
        raise ConfigError("features.exclude: it leaves no feature")
    kept += _hidden(available, kept, config, for_steps)
    _check_overridden(available, kept, config.overrides)
    config = config.model_copy(update={"overrides": _own_overrides(kept, config.overrides)})
    sizes, fits = _array_sizes(kept, config.overrides), array_fits(kept, config.overrides)
    try:
        return FeatureSet(
            _with_names_and_sizes(_with_dtype(feature, config, fits), sizes, config.overrides)
            for feature in kept
        )
    except SchemaError as clash:
        raise ConfigError(f"features: {clash}") from None


def array_fits(features: Iterable[Feature], overrides: Mapping[str, Override]) -> dict[str, str]:
    """By source, the `fit` of each array that has one. Features in one array share it."""
    fits: dict[str, str] = {}
    for feature in features if any(each.fit for each in overrides.values()) else ():
        if fit := _override_of(feature, overrides).fit:
            for level in feature.levels:
                if fits.setdefault(level.source, fit) != fit:
                    raise ConfigError(
                        f"features.overrides.{feature.name}.fit: another override gives {level.source} "
                        f"`fit: {fits[level.source]}`, and the features of one array must keep the same items"
                    )
    return fits


def _override_of(feature: Feature, overrides: Mapping[str, Override]) -> Override:
    """A key's feature also takes the settings for all the map's keys, unless it has its own."""
    if not feature.lookup:
        return overrides.get(feature.name, _NO_OVERRIDE)
    settings: dict[str, Any] = {}
    for name in (*feature.lookup.aliases, feature.name):
        given = overrides.get(name, _NO_OVERRIDE)
        settings |= given.model_dump(exclude_none=True, exclude={"keys", "name"} if given.keys else None)
    return Override(**settings)


def _own_overrides(features: Iterable[Feature], overrides: Mapping[str, Override]) -> dict[str, Override]:
    return {**overrides, **{each.name: _override_of(each, overrides) for each in features if each.lookup}}


def _overridable(features: Iterable[Feature]) -> dict[str, None]:
    """The names that an override can have."""
    names = []
    for feature in features:
        names.append(feature.name)
        if feature.lookup:
            names += [*feature.lookup.aliases, *(name for name, _ in feature.lookup.maps)]
    return dict.fromkeys(names)


def _check_overridden(
    available: FeatureSet, kept: Sequence[Feature], overrides: Mapping[str, Override]
) -> None:
    names = _overridable(kept)
    for name, override in overrides.items():
        if override.keys:
            _check_keys(available, kept, name, override)
        elif name not in names:
            raise ConfigError(f"features.overrides: there is no feature {name!r}{did_you_mean(name, names)}")


def _check_keys(available: FeatureSet, kept: Sequence[Feature], name: str, override: Override) -> None:
    key, own = f"features.overrides.{name}", FeatureSet(kept)
    if missing := missing_keys(available, name, override):
        if name in own:
            raise ConfigError(f"{key}.keys: {not_a_map(own, name)}")
        if name in _overridable(available) or f"{name}-present" in available:
            raise ConfigError(
                f"{key}.keys: {name} is a record with no field {missing[0]!r}. Take that key out, or declare "
                "it in a `schema` file, which `headrace init` writes"
            )
        maps = [each.removesuffix(".key") for each in available.names if each.endswith(".key")]
        raise ConfigError(f"features.overrides: there is no map {name!r}{did_you_mean(name, maps)}")
    if name not in _overridable(kept):
        raise ConfigError(
            f"{key}.keys: features.include or exclude leaves them all out. "
            f"Keep `{name}.*`, or take this override out"
        )
    is_shared = override.shape or override.dtype or override.fill is not None
    if is_shared and not any(each.lookup and name in each.lookup.aliases for each in kept):
        raise ConfigError(
            f"{key}: its values have several features, so set shape, dtype and fill on one of those, "
            f"as in {name}.{(override.keys or ())[0]}.<field>"
        )


def _with_globs_for_keys(available: FeatureSet, config: FeaturesConfig) -> FeaturesConfig:
    """The name of a map with `keys`, or of one of its own features, stands for the features of its keys."""
    lookups = {each.name: each.lookup for each in available if each.lookup and not each.is_mask}

    def resolved(pattern: str) -> list[str]:
        meant = [
            name
            for name, lookup in lookups.items()
            if pattern in dict(lookup.maps) or _matches(lookup.aliases, pattern)
        ]
        return meant if meant and not _matches(available.names, pattern) else [pattern]

    globs = {"include": config.include, "exclude": config.exclude} if lookups else {}
    return config.model_copy(
        update={key: tuple(name for each in given for name in resolved(each)) for key, given in globs.items()}
    )


def _hidden(
    available: FeatureSet, kept: Sequence[Feature], config: FeaturesConfig, for_steps: Container[str]
) -> list[Feature]:
    names, renamed = {each.name for each in kept}, {each.name for each in config.overrides.values()}
    used = (name for name in available.names if name.lower() in for_steps and name not in renamed)
    return [replace(each, hidden=True) for each in available.subset(used) if each.name not in names]


def matching(features: FeatureSet, patterns: Iterable[str], key: str) -> set[str]:
    """Return the names that any glob matches. One that matches nothing raises a ConfigError about `key`."""
    names, matched = features.names, set()
    for pattern in patterns:
        hits = _matches(names, pattern)
        if not hits:
            hint = did_you_mean(pattern, [*names, *(f"{name.rpartition('.')[0]}.*" for name in names)])
            raise ConfigError(f"{key}: {pattern!r} matches no feature{hint}")
        matched |= hits
    return matched


def unmatched(available: FeatureSet, config: FeaturesConfig) -> list[str]:
    """The globs, the names of overrides and the `keys` that match no feature."""
    config = _with_globs_for_keys(available, config)
    names = _overridable([*available, *_metadata_features(config, has_text_key=True)])
    missing = [each for each in (*config.include, *config.exclude) if not _matches(available.names, each)]
    for name, override in config.overrides.items():
        keys = [f"{name}.{key}" for key in missing_keys(available, name, override)]
        missing += keys if name in names else [name]
    return list(dict.fromkeys(missing))


def without_names(config: FeaturesConfig, names: Container[str]) -> FeaturesConfig:
    """An `include` keeps its globs if none would be left, since an empty one includes everything."""

    def with_fewer_keys(name: str, override: Override) -> Override:
        keys = tuple(key for key in override.keys or () if f"{name}.{key}" not in names)
        return override.model_copy(update={"keys": keys}) if keys else override

    kept = {
        "include": tuple(each for each in config.include if each not in names) or config.include,
        "exclude": tuple(each for each in config.exclude if each not in names),
        "overrides": {
            name: with_fewer_keys(name, each) for name, each in config.overrides.items() if name not in names
        },
    }
    return config.model_copy(update=kept)


def _matches(names: Iterable[str], pattern: str) -> set[str]:
    return {name for name in names if name == pattern or fnmatchcase(name, pattern)}


def left_out(available: FeatureSet, selected: FeatureSet, config: FeaturesConfig) -> list[str]:
    """The `opt_in` features that are missing for no other reason."""
    if not any(feature.opt_in for feature in available):
        return []
    sources = {feature.source for feature in selected}
    config = _with_globs_for_keys(available, config)
    with_all = _included(available, config.include, config.exclude, available)
    missing, own_masks = (each for each in with_all if each.name not in sources), _opt_in_masks(available)
    return [each.name for each in missing if each.opt_in and (not each.is_mask or each.name in own_masks)]


def _opt_in_masks(available: FeatureSet) -> set[str]:
    """The `opt_in` masks around features that the first release gave without them."""
    if not any(feature.opt_in for feature in available):
        return set()
    masks = {mask for each in available if not each.opt_in for mask in available.masks_around(each)}
    return {name for name in masks if available[name].opt_in}


def without_masks(available: FeatureSet, masks: set[str]) -> FeatureSet:
    def nearest(mask: str | None) -> str | None:
        return nearest(available[mask].mask) if mask and mask in masks else mask

    def unmasked(feature: Feature) -> Feature:
        levels = tuple(replace(level, mask=nearest(level.mask)) for level in feature.levels)
        nullable = feature.nullable and feature.mask not in masks
        return replace(feature, mask=nearest(feature.mask), nullable=nullable, levels=levels)

    return FeatureSet(unmasked(each) for each in available if each.name not in masks) if masks else available


def _asked_for(available: FeatureSet, include: Sequence[str]) -> set[str]:
    """The `opt_in` features that `include` names. A glob that matches others too may predate them."""
    matches = (matching(available, [pattern], "features.include") for pattern in include)
    return {name for names in matches if all(available[each].opt_in for each in names) for name in names}


def _included(
    available: FeatureSet, include: Sequence[str], exclude: Sequence[str], opted_in: Container[str]
) -> list[Feature]:
    """Apply `include` and `exclude`. Masks stay with their values, so that no null is taken for a zero."""
    included = matching(available, include, "features.include")
    unasked = {each.name for each in available if each.opt_in and each.name not in opted_in}
    unasked -= _asked_for(available, include)
    covering = {
        mask for each in available if each.name not in unasked for mask in available.masks_around(each)
    }
    wanted = included if include else set(available.names) - covering
    wanted |= {name for name in available.names if name.startswith(KEY_PREFIX)} - covering
    wanted -= unasked | matching(available, exclude, "features.exclude")
    needed = {mask for name in wanted for mask in available.masks_around(available[name])}
    for pattern in exclude:
        if matching(available, [pattern], "features.exclude") <= needed:
            raise ConfigError(
                f"features.exclude: {pattern!r} matches only masks, which stay with their values"
            )
    return [feature for feature in available if feature.name in wanted or feature.name in needed]


def _metadata_features(config: FeaturesConfig, has_text_key: bool) -> Iterator[Feature]:
    for name in dict.fromkeys([*config.metadata, *["key"] * has_text_key]):
        path = FieldPath(METADATA_PREFIX + name)
        if path == _KEY:
            yield from _nullable_bytes(path, LogicalType.TEXT if has_text_key else None)
        else:
            yield path.feature(DType.INT64, METADATA_TYPES.get(path.name))
    for name in dict.fromkeys(config.headers):
        yield from _nullable_bytes(FieldPath(HEADER_PREFIX + name), LogicalType.TEXT)


def _nullable_bytes(path: FieldPath, logical_type: LogicalType | None) -> tuple[Feature, Feature]:
    return path.mask_feature(), path.present().feature(DType.BYTES, logical_type)


def _with_dtype(feature: Feature, config: FeaturesConfig, fits: Container[str]) -> Feature:
    override = config.overrides.get(feature.name, _NO_OVERRIDE)
    key = f"features.overrides.{feature.name}"
    if feature.is_mask:
        if override.dtype or override.fill is not None:
            raise ConfigError(f"{key}: a mask takes no dtype or fill")
        return feature
    dtype, logical_type = feature.dtype, feature.logical_type
    if override.dtype == "timestamp":
        if dtype != DType.BYTES and logical_type != LogicalType.TIMESTAMP_MILLIS:
            raise ConfigError(
                f"{key}.dtype: only text can become a timestamp, and this is {logical_type or dtype}. "
                "Take the dtype out, since `time` takes numbers and other units as they are"
            )
        dtype, logical_type = DType.INT64, LogicalType.TIMESTAMP_MILLIS
    elif override.dtype:
        if dtype == DType.BYTES or (override.dtype == "int64" and dtype not in WHOLE_NUMBERS):
            raise ConfigError(f"{key}.dtype: {dtype} values cannot become {override.dtype}")
        dtype = DType(override.dtype)
    elif dtype in WHOLE_NUMBERS:
        dtype = DType.INT64
    elif dtype == DType.FLOAT64 and not (feature.exact or feature.hidden):
        dtype = DType(config.doubles)
    typed = replace(feature, dtype=dtype).with_logical_type(logical_type)
    if override.fill is None:
        return typed
    is_padded = any(
        level.source in fits or ((override.shape or level.size) and level.mask) for level in feature.levels
    )
    if feature.mask is None and not is_padded:
        raise ConfigError(f"{key}.fill: this feature has no null values to fill")
    return replace(typed, fill=_parse_fill(typed, override, key))


def _parse_fill(feature: Feature, override: Override, key: str) -> int | float | str:
    text = str(override.fill)
    if feature.dtype == DType.BYTES:
        return text
    text = {"true": "1", "false": "0", ".nan": "nan", ".inf": "inf", "-.inf": "-inf"}.get(text.lower(), text)
    try:
        number = int(np.int64(text)) if feature.dtype == DType.INT64 else float(text)
    except (ValueError, OverflowError):
        raise ConfigError(f"{key}.fill: {text!r} is not a value of type {feature.dtype}") from None
    return number if math.isfinite(number) else str(number)


def _array_sizes(features: list[Feature], overrides: dict[str, Override]) -> dict[str, int]:
    """Return the size that `shape` overrides give each array. Features in one array share its size."""
    sizes: dict[str, int] = {}
    for feature in features:
        shape = overrides.get(feature.name, _NO_OVERRIDE).shape
        if shape is None:
            continue
        key = f"features.overrides.{feature.name}.shape"
        if len(shape) != len(feature.levels):
            raise ConfigError(f"{key}: the feature has {counted(len(feature.levels), 'dimension')}")
        for level, size in zip(feature.levels, shape, strict=True):
            if sizes.setdefault(level.source, size) != size:
                raise ConfigError(f"{key}: another override gives {level.source} size {sizes[level.source]}")
    return sizes


def _with_names_and_sizes(feature: Feature, sizes: dict[str, int], overrides: dict[str, Override]) -> Feature:
    def rename(name: str) -> str:
        """A feature's own masks and arrays follow its new name, and a map's keys follow the map's."""
        stem = name.removesuffix("-present")
        while stem.endswith("-item"):
            stem = stem.removesuffix("-item")
        for old in (name, stem):
            if old in overrides and (new := overrides[old].name):
                return new + name.removeprefix(old)
        for old, _ in feature.lookup.maps[::-1] if feature.lookup else ():
            if name.startswith(f"{old}.") and old in overrides and (new := overrides[old].name):
                return new + name.removeprefix(old)
        return name

    levels = tuple(
        Level(rename(level.name), level.source, level.mask and rename(level.mask), sizes.get(level.source))
        for level in feature.levels
    )
    return replace(
        feature, name=rename(feature.name), mask=feature.mask and rename(feature.mask), levels=levels
    )
