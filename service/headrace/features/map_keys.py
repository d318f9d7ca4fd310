"""The override `keys`, which puts a nullable feature for each named key in place of a map's features."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from headrace.config import Override
from headrace.errors import ConfigError, SchemaError
from headrace.features.feature import DType, Feature, FeatureSet, Level, LogicalType, Lookup, MapKey

_PRESENT = "-present"
_BOOLEANS = {"false": 0, "true": 1}
_INT64_VALUES = 2**64


def with_keys(available: FeatureSet, overrides: Mapping[str, Override], of_records: bool) -> FeatureSet:
    """It passes over a name that matches nothing, which may be yet to come. Raises ConfigError.

    With `of_records`, keys may choose a record's fields, since JSON writes records and maps alike.
    """
    pending = {name: each.keys for name, each in overrides.items() if each.keys}
    # The innermost goes first, as `m.value` is gone once `m` has keys. But `m.a` appears only then.
    while name := max((each for each in pending if _has_any(available, each)), key=len, default=None):
        keys = list(dict.fromkeys(pending.pop(name)))
        try:
            if key_feature := _key_feature(available, name):
                available = _look_up(available, key_feature, keys)
            elif of_records and name not in available:
                available = _choose_fields(available, name, keys)
            else:
                raise SchemaError(not_a_map(available, name))
        except SchemaError as error:
            raise ConfigError(f"features.overrides.{name}.keys: {error}") from None
    return available


def with_keys_of(available: FeatureSet, features: FeatureSet) -> FeatureSet:
    """As `with_keys`, for the keys that gave these features. A stored feature has no `lookup`."""
    while keys_by_map := _keys_in(features, available):
        name = max(keys_by_map, key=len)
        try:
            available = _look_up(available, available[f"{name}.key"], keys_by_map[name])
        except SchemaError:  # They come from another schema.
            break
    return available


def not_a_map(available: FeatureSet, name: str) -> str:
    kind = available[name].type_text if name in available else "a record"
    remedy = "" if name in available else ". To choose among its fields, use features.include"
    return f"{name} is {kind}, and not a map{remedy}"


def missing_keys(available: FeatureSet, name: str, override: Override) -> list[str]:
    """Of the features that `with_keys` gave. A map has any key, but a record may lack one."""
    found = {key for each in available if each.lookup for map, key in each.lookup.maps if map == name}
    return [key for key in override.keys or () if key not in found]


def origin_of(feature: Feature) -> str:
    """The source of the schema's feature that it is read from."""
    return feature.lookup.origin if feature.lookup else feature.source


def origins_of(feature: Feature) -> list[str]:
    """As `origin_of`, after the keys of the maps that it is found in."""
    return [*(each.feature for each in (feature.lookup.keys if feature.lookup else ())), origin_of(feature)]


def _has_any(available: FeatureSet, name: str) -> bool:
    return name in available or any(each.startswith(f"{name}.") for each in available.names)


def _key_feature(available: FeatureSet, name: str) -> Feature | None:
    """An array of records with only a `key` and a `value` is a map too, as in Protobuf and Kafka Connect."""
    if f"{name}.key" not in available:
        return None
    key = available[f"{name}.key"]
    if key.mask or not key.levels or key.dtype in (DType.FLOAT32, DType.FLOAT64):
        return None
    entries, value = key.levels[-1], f"{name}.value"
    others = [each.name for each in available if entries in each.levels and each is not key]
    are_values = all(each == value or each.startswith((f"{value}.", f"{value}-")) for each in others)
    return key if are_values and not entries.source.removeprefix(name).replace("-item", "") else None


def _look_up(available: FeatureSet, key_feature: Feature, keys: Sequence[str]) -> FeatureSet:
    inside = [each for each in available if key_feature.levels[-1] in each.levels]
    names, values = {each.name for each in inside}, [each for each in inside if each is not key_feature]
    found = [each for key in keys for each in _features_of_key(key_feature, values, key)]
    return FeatureSet(
        each
        for feature in available
        for each in (found if feature is key_feature else [] if feature.name in names else [feature])
    )


def _features_of_key(key_feature: Feature, values: Sequence[Feature], key: str) -> Iterator[Feature]:
    """One mask says both that the key is there and that its value is not null."""
    map_name, (*outer, entries) = key_feature.name.removesuffix(".key"), key_feature.levels
    old_stem, stem = f"{map_name}.value", f"{map_name}.{key}"
    mask = stem + _PRESENT
    step = MapKey(origin_of(key_feature), _as_cell(key_feature, key))

    def renamed(name: str) -> str:
        return stem + name.removeprefix(old_stem)

    def masked(name: str | None, is_outermost: bool) -> str | None:
        return renamed(name) if name else mask if is_outermost else None

    def lookup(feature: Feature) -> Lookup:
        old = feature.lookup or Lookup(feature.source)
        aliases = [] if feature.is_mask or feature is key_feature else [feature.name]
        aliases += [map_name] if feature.name == old_stem else []
        return Lookup(old.origin, (*old.keys, step), (*old.maps, (map_name, key)), (*aliases, *old.aliases))

    own_mask = next((each for each in values if each.name == old_stem + _PRESENT), key_feature)
    yield Feature(mask, mask, DType.BOOL, tuple(outer), entries.mask, is_mask=True, lookup=lookup(own_mask))
    for feature in values:
        if feature is own_mask:
            continue
        inner = [
            Level(renamed(level.name), renamed(level.source), masked(level.mask, depth == 0))
            for depth, level in enumerate(feature.levels[len(outer) + 1 :])
        ]
        name = renamed(feature.name)
        yield replace(
            feature,
            name=name,
            source=name,
            levels=(*outer, *inner),
            mask=masked(feature.mask, not inner),
            nullable=feature.nullable or (name == stem and not inner),
            opt_in=feature.opt_in and not key_feature.opt_in,  # To name a key is to ask for the map.
            lookup=lookup(feature),
        )


def _as_cell(key_feature: Feature, key: str) -> bytes:
    """The bytes that a Batch holds for this key."""
    if key_feature.dtype == DType.BYTES:
        return key.encode()
    is_boolean = key_feature.logical_type == LogicalType.BOOLEAN
    try:
        number = _BOOLEANS[key] if is_boolean else int(key)
        return np.int64(
            number - _INT64_VALUES * (key_feature.unsigned and 2 * number >= _INT64_VALUES)
        ).tobytes()
    except (KeyError, ValueError, OverflowError):
        kind = "'true' and 'false'" if is_boolean else "64-bit integers"
        raise SchemaError(f"the map's keys are {kind}, and {key!r} is not one") from None


def _choose_fields(available: FeatureSet, name: str, keys: Sequence[str]) -> FeatureSet:
    def chosen(feature: Feature) -> Feature | None:
        if not feature.name.startswith(f"{name}."):
            return feature
        rest = feature.name.removeprefix(f"{name}.")
        if (key := next((each for each in keys if _is_of_field(rest, each)), None)) is None:
            return None
        old = feature.lookup or Lookup(feature.source)
        aliases = (*old.aliases, name) if rest == key else old.aliases
        return replace(feature, lookup=old._replace(maps=(*old.maps, (name, key)), aliases=aliases))

    kept = {each.name: each for each in map(chosen, available) if each}
    return FeatureSet(kept.get(each.name, each) for each in available.subset(kept))


def _is_of_field(name: str, field: str) -> bool:
    rest = name.removeprefix(field)
    return name.startswith(field) and (rest.startswith(".") or rest.replace("-item", "") in ("", _PRESENT))


def _keys_in(features: FeatureSet, available: FeatureSet) -> dict[str, list[str]]:
    """By map. A key shows as a mask that the schema lacks, directly under the map's name."""
    keys = defaultdict(list)
    for mask in features:
        depth = len(mask.levels)
        if not mask.is_mask or (mask.source in available and len(available[mask.source].levels) == depth):
            continue
        around = features[mask.mask].source if mask.mask else ""
        name = stem = mask.source.removesuffix(_PRESENT)
        while (name := name.rpartition(".")[0]) and not around.startswith(f"{name}."):
            if (key := _key_feature(available, name)) and len(key.levels) == depth + 1:
                keys[name].append(stem.removeprefix(f"{name}."))
                break
    return keys
