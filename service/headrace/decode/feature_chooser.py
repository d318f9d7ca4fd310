"""Chooses a topic's features from its reader schemas, its settings and what its dataset already has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headrace.config import TopicConfig
from headrace.decode.chooser import Choice
from headrace.decode.format import (
    null_default,
)
from headrace.decode.keys import key_defaults
from headrace.errors import ConfigError
from headrace.features.evolve import with_defaults
from headrace.features.feature import (
    TEXT_KEY,
    DType,
    Feature,
    FeatureSet,
    LogicalType,
    ReaderSchema,
    SchemaText,
)
from headrace.features.map_keys import origin_of, origins_of, with_keys, with_keys_of
from headrace.features.select import (
    ADDED_PREFIX,
    WEIGHT,
    array_fits,
    is_from_kafka,
    is_from_steps,
    key_features,
    left_out,
    select_features,
    unmatched,
    without_names,
)
from headrace.steps.row_steps import BoundSteps, RowSteps


class FeatureChooser:
    """`value` and `key` are the chosen reader schemas, and `pinned` is the dataset's, if it has one."""

    def __init__(self, topic: str, config: TopicConfig) -> None:
        self._topic, self._config = topic, config
        self._has_text_key = config.key is not None and config.key.format == "string"
        with self._errors_of_settings():
            self.steps = RowSteps(config, topic)

    def describe(self, value: Choice, key: Choice | None, pinned: ReaderSchema | None) -> ReaderSchema:
        config, of_schemas = self._config, in_schemas(value, key)
        had = pinned.features if pinned else FeatureSet(())
        units, features = _time_units(of_schemas, pinned), self.bind(value, key, pinned).features
        if pinned and any(name not in had for name in features.names):
            kept = (feature for feature in features if feature.name in had)
            existing = {source for each in kept for source in (each.source, *origins_of(each))}
            defaults = _defaults(value, key, features, existing)
            defaults |= _defaults_of_keys(features, had, defaults)
            features = with_defaults(features, defaults, had, self.fits(value, key))
            lacking = {origin_of(each) for each in features if each.name not in had and each.default is None}
            if config.evolve and (nullable := value.reader.with_nulls(existing, lacking)) is not value.reader:
                return self.describe(value._replace(reader=nullable), key, replace(pinned, known_units=units))
        selected, possible = {feature.source for feature in features}, with_keys_of(of_schemas, had)
        excluded = frozenset(
            each.name
            for each in had
            if each.source not in selected
            and (each.source in possible or is_from_kafka(each) or is_from_steps(each))
        )
        key_text = TEXT_KEY if self._has_text_key else None
        if key:
            key_text = SchemaText(config.parts[1].format, key.reader.text, key.inferred)
        return ReaderSchema(
            config.format,
            value.reader.text,
            value.inferred,
            features,
            config.envelope,
            key_text,
            excluded,
            units,
        )

    def bind(self, value: Choice, key: Choice | None, pinned: ReaderSchema | None) -> BoundSteps:
        """Choose the features. Once a dataset evolves, the settings may name fields that are yet to come."""
        available = self._available(value, key)
        available = self.steps.without_displaced(available, pinned.features) if pinned else available
        config = self.steps.input_settings(available)
        if self._config.evolve and pinned:
            config = without_names(config, unmatched(available, config))
        opted_in = (
            available
            if self._config.evolve
            else {each.source for each in (pinned.features if pinned else ())}
        )
        with self._errors_of_settings():
            selected = select_features(available, config, opted_in, self._has_text_key, self.steps.used_names)
            selected = _with_units(selected, available, _time_units(in_schemas(value, key), pinned))
            return self.steps.bind(
                available, selected, has_weight=bool(pinned and WEIGHT in list(pinned.features))
            )

    def fits(self, value: Choice, key: Choice | None) -> dict[str, str]:
        available = self._available(value, key)
        with self._errors_of_settings():
            return array_fits(available, self.steps.input_settings(available).overrides)

    def left_out(self, value: Choice, key: Choice | None, chosen: FeatureSet) -> list[str]:
        config = self.steps.input_settings(available := self._available(value, key))
        return left_out(available, chosen, without_names(config, unmatched(available, config)))

    def unmatched(self, value: Choice, key: Choice | None) -> list[str]:
        available = self._available(value, key)
        return unmatched(available, self.steps.input_settings(available))

    def _available(self, value: Choice, key: Choice | None) -> FeatureSet:
        """The features that the settings can name."""
        is_json = any(each.format == "json" for each in self._config.parts)
        with self._errors_of_settings():
            return with_keys(in_schemas(value, key), self._config.features.overrides, of_records=is_json)

    @contextmanager
    def _errors_of_settings(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"topics.{self._topic}.{error}") from None


def in_schemas(value: Choice, key: Choice | None) -> FeatureSet:
    features = value.reader.features
    return FeatureSet([*features, *key_features(key.reader.features)]) if key else features


def _time_units(available: FeatureSet, pinned: ReaderSchema | None) -> dict[str, LogicalType]:
    """An added feature has the unit that its expression gives."""
    units = available.time_units | (pinned.time_units if pinned else {})
    return {source: unit for source, unit in units.items() if not source.startswith(ADDED_PREFIX)}


def _with_units(selected: FeatureSet, available: FeatureSet, units: dict[str, LogicalType]) -> FeatureSet:
    """A map's keys share the unit of its values. Text that an override makes a time has its own unit."""
    return selected.with_time_units(
        {
            each.source: units[origin_of(each)]
            for each in available
            if origin_of(each) in units and each.dtype != DType.BYTES
        }
    )


def _defaults_of_keys(features: FeatureSet, had: FeatureSet, by_origin: dict[str, Any]) -> dict[str, Any]:
    """A new key is null in older rows. A new field in the value of an old key has that field's default."""
    defaults, arrays = {}, {level.name for level in had.levels}
    for feature in features:
        if feature.lookup and feature.lookup.keys and feature.name not in had:
            masks = (features[name] for name in (feature.name, *features.masks_around(feature)))
            key_masks = {f"{name}.{key}-present" for name, key in feature.lookup.maps}
            is_of_new_key = any(each.source in key_masks and each.name not in had for each in masks)
            new_levels = tuple(level for level in feature.levels if level.name not in arrays)
            null = null_default(replace(feature, levels=new_levels))
            defaults[feature.source] = null if is_of_new_key else by_origin.get(feature.lookup.origin)
    return defaults


def _defaults(value: Choice, key: Choice | None, features: FeatureSet, existing: set[str]) -> dict[str, Any]:
    """By source. Rows that were stored without a key or a header read as having none."""
    defaults = value.reader.defaults(existing) | (key_defaults(key.reader, existing) if key else {})
    for feature in features:
        mask = feature if feature.is_mask else feature.mask and features[feature.mask]
        is_own = feature.source not in value.reader.features and feature.source not in defaults
        if is_own and mask and mask.source not in existing:
            defaults[feature.source] = null_default(feature)
        if _lacks_its_mask(feature, features, value.reader.features, existing):
            defaults.pop(feature.source, None)
    return defaults


def _lacks_its_mask(
    feature: Feature, selected: FeatureSet, available: FeatureSet, existing: set[str]
) -> bool:
    """Whether older rows could be null in it only by an `opt_in` mask that the dataset does not have."""
    if feature.is_mask or feature.opt_in or feature.source not in available:
        return False
    masks = {selected[name].source for name in selected.masks_around(feature)}
    return masks <= existing and not available.masks_around(available[feature.source]) <= masks
