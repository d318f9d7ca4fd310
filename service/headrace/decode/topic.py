"""The long-lived decoder of one topic: it proposes a reader schema, decodes with it, and sees it outgrown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache

from headrace.config import TopicConfig
from headrace.decode.batch import BatchDecoder
from headrace.decode.chooser import Choice, ReaderChooser
from headrace.decode.format import (
    SKIP,
    OtherTypeFault,
    SchemaSource,
    UnknownFields,
    null_default,
    schema_fault,
)
from headrace.decode.framing.unframe import unframe
from headrace.decode.keys import KeyedDecoder, key_defaults, key_fault, keys_as_values
from headrace.decode.registry import Registry
from headrace.decode.writers import WriterSummary
from headrace.errors import ConfigError, Fault, Reason, SchemaError, SchemaPending
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.evolve import extend, with_defaults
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
from headrace.features.overrides import Overrides, without_bad_rows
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
from headrace.messages import NO_MESSAGES, Messages
from headrace.steps.row_steps import BoundSteps, RowSteps, StepRunner

_MOST_CANDIDATES = 32
_NO_KEY = Fault(
    Reason.UNKNOWN_SCHEMA,
    "it has no key, and no key has given a schema yet; set key.schema or key.subject",
)


class SchemaOutgrown(Exception):
    """The first message needs the `proposed` reader schema. Adopt that, or a later one, and decode again."""

    def __init__(self, proposed: ReaderSchema) -> None:
        self.proposed = proposed


class OverridingDecoder:
    """As the decoder that it wraps, which gives the inputs of the overrides, and then applies those."""

    def __init__(self, decoder: BatchDecoder | KeyedDecoder, overrides: Overrides) -> None:
        self._decoder, self._overrides = decoder, overrides
        self.layout, self.writers = overrides.layout, decoder.writers

    def decode(self, messages: Messages) -> Decoded:
        decoded = self._decoder.decode(messages)
        decoded.batch, bad_rows = self._overrides.apply(decoded.batch)
        return without_bad_rows(decoded, bad_rows)


_RowDecoder = BatchDecoder | KeyedDecoder | OverridingDecoder


class SteppedDecoder:
    """As the decoder that it wraps, and then runs the row steps."""

    def __init__(self, decoder: _RowDecoder, steps: StepRunner) -> None:
        self._decoder, self._steps = decoder, steps
        self.layout, self.writers = steps.layout, decoder.writers

    def decode(self, messages: Messages) -> Decoded:
        return self._steps.run(self._decoder.decode(messages))


Decoder = _RowDecoder | SteppedDecoder


class TopicDecoder:
    """Call `propose`, then `adopt` what the dataset accepts, then `decode`.

    Any of them may raise Outage. After SchemaPending, call again with the same messages.
    """

    def __init__(
        self,
        topic: str,
        config: TopicConfig,
        registry: Registry | None,
        most_lookups: int | None = None,
        *,
        may_extend: bool = False,
        for_serving: bool = False,
    ) -> None:
        """`most_lookups` bounds the writer schemas that one call asks for, by leaving later messages out.

        With `may_extend`, and if the topic is set to `evolve`, `decode` may raise SchemaOutgrown. With
        `for_serving`, no row is dropped.
        """
        self.topic, self.config, self._for_serving = topic, config, for_serving
        self.reader: ReaderSchema | None = None
        self._most_tried = most_lookups if any(each.uses_registry for each in config.parts) else None
        self._values, *keys = (
            ReaderChooser(topic, each, registry, most_lookups, may_extend and config.evolve)
            for each in config.parts
        )
        self._keys = keys[0] if keys else None
        self._has_text_key = config.key is not None and config.key.format == "string"
        with self._errors_of_settings():
            self.steps = RowSteps(config, topic)
        self._decoder: Decoder | None = None
        self._candidates: LRUCache[tuple[str, SchemaSource], tuple[ReaderSchema, Decoder] | Fault] = LRUCache(
            _MOST_CANDIDATES
        )

    @property
    def layout(self) -> Layout:
        return self._decoder.layout if self._decoder else Layout(FeatureSet(()))

    @property
    def compiles(self) -> int:
        return self._decoder.writers.compiles if self._decoder else 0

    @property
    def warnings(self) -> list[str]:
        """About the registry's schemas that have been used so far."""
        return self._values.finder.warnings + (self._keys.finder.warnings if self._keys else [])

    def writers(self) -> list[WriterSummary]:
        return self._decoder.writers.summaries() if self._decoder else []

    def wants_sample(self, messages: Messages) -> bool:
        """Whether a schema would be inferred from their values, so that more of them give a better one."""
        bare = self._values.bare_bodies(messages)
        return bool(bare or (self._keys and self._keys.bare_bodies(keys_as_values(messages))))

    def propose(
        self, pinned: ReaderSchema | None, messages: Messages | None = None, sample: Messages | None = None
    ) -> ReaderSchema | None:
        """None while the values' schema, or the keys', must wait for a good message.

        A schema that is inferred from values comes from the `sample`, if that gives one.
        """
        whole = [each for each in (sample, messages) if each is not None]
        # With no reader, any message may cost a look-up. `propose` and `decode` must try the same ones.
        messages = None if messages is None else messages[: self._most_tried]

        def choose(chooser: ReaderChooser, text: SchemaText | None) -> Choice | None:
            for each in whole if whole and chooser.config.infers_schema else [messages]:
                own = keys_as_values(each) if each is not None and chooser is self._keys else each
                if choice := chooser.choose(text, own):
                    return choice
            return None

        is_alike = pinned is not None and pinned.envelope == self.config.envelope
        try:
            with self._one_wait_for(messages):
                value = choose(self._values, pinned.value if pinned and is_alike else None)
                if value is None or self._keys is None:
                    return value and self._describe(value, None, pinned)
                key = choose(self._keys, pinned.key if pinned else None)
                return key and self._describe(value, key, pinned)
        except SchemaError as error:
            raise ConfigError(f"topics.{self.topic}: the reader schema cannot be used: {error}") from None

    def with_units_of(self, pinned: ReaderSchema, schema_ids: Sequence[str]) -> ReaderSchema:
        """Take each unit from the first of these writers that has it, since the first release stored none."""
        reader, units = self._values.load(pinned.value).reader, dict[str, LogicalType]()
        inputs = Overrides(_in_schemas(*self._load(pinned)), pinned.features, {}).inputs
        decoder = reader.decoder(Layout(inputs), self.config.limits, inferred=True)
        for schema_id in schema_ids:
            with suppress(SchemaError):
                if writer := self._values.writer_named(schema_id):
                    units = {**decoder.compile(writer).time_units, **units}
        return replace(pinned, known_units=units)

    def left_out(self, schema: ReaderSchema) -> list[str]:
        """The features that the schema gives only when asked, and that nobody has asked for."""
        config = self.steps.input_settings(available := self._available(*self._load(schema)))
        return left_out(available, schema.features, without_names(config, unmatched(available, config)))

    def unmatched(self, schema: ReaderSchema) -> list[str]:
        """The names and globs in the settings that await their fields."""
        available = self._available(*self._load(schema))
        return unmatched(available, self.steps.input_settings(available))

    def adopt(self, reader: ReaderSchema) -> None:
        if reader != self.reader:
            decoder = self.batch_decoder(reader)
            decoder.decode(NO_MESSAGES)  # Loading the kernels takes seconds the first time on a machine.
            decoder.writers.compiles += self.compiles
            self.reader, self._decoder = reader, decoder
            self._candidates.clear()

    def batch_decoder(self, schema: ReaderSchema) -> Decoder:
        value, key = self._load(schema)
        if not (self.config.has_steps or any(map(is_from_steps, schema.features))):
            return self._decoder_of(schema.features, value, key)
        bound = self.bound_steps(schema)
        if self._for_serving:
            bound = self.steps.for_serving(bound, schema.features)
        steps = StepRunner(bound, schema.features)
        return SteppedDecoder(self._decoder_of(steps.inputs, value, key), steps)

    def bound_steps(self, schema: ReaderSchema) -> BoundSteps:
        return self._bind(*self._load(schema), schema)

    def decode(self, messages: Messages) -> Decoded:
        """Covers at least the first message. It stops at a great size, `most_lookups` or an extension."""
        with self._one_wait_for(messages):
            if self._decoder is None:
                decoded = self._reject_all(messages[: self._most_tried])
            elif (decoded := self._decoder.decode(messages)).faults:
                decoded = self._up_to_extension(self._decoder, decoded)
        if self.config.other_types:
            others = {each for each in decoded.faults.values() if isinstance(each, OtherTypeFault)}
            renamed: dict[Fault, Fault] = {each: Fault(Reason.OTHER_TYPE, each.detail) for each in others}
            decoded.faults = {index: renamed.get(fault, fault) for index, fault in decoded.faults.items()}
        return decoded

    def _decoder_of(self, features: FeatureSet, value: Choice, key: Choice | None) -> _RowDecoder:
        overrides = Overrides(_in_schemas(value, key), features, self._fits(value, key))
        values = partial(BatchDecoder, self._values.origin, value.reader, lenient=self._is_lenient(value))
        decoder = (
            values(overrides.inputs)
            if self._keys is None or key is None
            else KeyedDecoder(self._keys.origin, key.reader, overrides.inputs, self._is_lenient(key), values)
        )
        return OverridingDecoder(decoder, overrides) if overrides.are_needed else decoder

    def _available(self, value: Choice, key: Choice | None) -> FeatureSet:
        """The features that the settings can name."""
        is_json = any(each.format == "json" for each in self.config.parts)
        with self._errors_of_settings():
            return with_keys(_in_schemas(value, key), self.config.features.overrides, of_records=is_json)

    def _fits(self, value: Choice, key: Choice | None) -> dict[str, str]:
        available = self._available(value, key)
        with self._errors_of_settings():
            return array_fits(available, self.steps.input_settings(available).overrides)

    @contextmanager
    def _errors_of_settings(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"topics.{self.topic}.{error}") from None

    @contextmanager
    def _one_wait_for(self, messages: Messages | None) -> Iterator[None]:
        try:
            yield
        except SchemaPending:
            if messages is not None:
                self._values.finder.wait_together(unframe(messages, self.config))
                if self._keys:
                    self._keys.finder.wait_together(unframe(keys_as_values(messages), self._keys.config))
            raise

    def _is_lenient(self, choice: Choice) -> bool:
        """A reader that the user has named holds writers to its own types, unless it is to evolve."""
        return choice.inferred or self.config.evolve

    def _load(self, schema: ReaderSchema) -> tuple[Choice, Choice | None]:
        key = self._keys.load(schema.key) if self._keys and schema.key else None
        return self._values.load(schema.value), key

    def _describe(self, value: Choice, key: Choice | None, pinned: ReaderSchema | None) -> ReaderSchema:
        config, in_schemas = self.config, _in_schemas(value, key)
        had = pinned.features if pinned else FeatureSet(())
        units, features = _time_units(in_schemas, pinned), self._bind(value, key, pinned).features
        if pinned and any(name not in had for name in features.names):
            kept = (feature for feature in features if feature.name in had)
            existing = {source for each in kept for source in (each.source, *origins_of(each))}
            defaults = _defaults(value, key, features, existing)
            defaults |= _defaults_of_keys(features, had, defaults)
            features = with_defaults(features, defaults, had, self._fits(value, key))
            lacking = {origin_of(each) for each in features if each.name not in had and each.default is None}
            if config.evolve and (nullable := value.reader.with_nulls(existing, lacking)) is not value.reader:
                return self._describe(
                    value._replace(reader=nullable), key, replace(pinned, known_units=units)
                )
        selected, possible = {feature.source for feature in features}, with_keys_of(in_schemas, had)
        excluded = frozenset(
            each.name
            for each in had
            if each.source not in selected
            and (each.source in possible or is_from_kafka(each) or is_from_steps(each))
        )
        key_text = TEXT_KEY if self._has_text_key else None
        if self._keys and key:
            key_text = SchemaText(self._keys.config.format, key.reader.text, key.inferred)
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

    def _bind(self, value: Choice, key: Choice | None, pinned: ReaderSchema | None) -> BoundSteps:
        """Choose the features. Once a dataset evolves, the settings may name fields that are yet to come."""
        available = self._available(value, key)
        available = self.steps.without_displaced(available, pinned.features) if pinned else available
        config = self.steps.input_settings(available)
        if self.config.evolve and pinned:
            config = without_names(config, unmatched(available, config))
        opted_in = (
            available if self.config.evolve else {each.source for each in (pinned.features if pinned else ())}
        )
        with self._errors_of_settings():
            selected = select_features(available, config, opted_in, self._has_text_key, self.steps.used_names)
            selected = _with_units(selected, available, _time_units(_in_schemas(value, key), pinned))
            return self.steps.bind(
                available, selected, has_weight=bool(pinned and WEIGHT in list(pinned.features))
            )

    def _up_to_extension(self, decoder: Decoder, decoded: Decoded) -> Decoded:
        """Stop before the first message that needs an extension, or raise SchemaOutgrown if it is the first.

        An extension is for good, so only a message that decodes under it may bring it about.
        """
        groups = defaultdict(list)
        for index, fault in decoded.faults.items():
            if isinstance(fault, UnknownFields):
                groups[fault.part, fault.writer].append(index)
        stop, faults = len(decoded.messages), dict[int, Fault]()
        for (part, writer), members in groups.items():
            if members := [index for index in members if index < stop]:
                bad = self._try_extension(part, writer, decoded.messages[members], is_first=members[0] == 0)
                faults |= dict(zip(members, bad, strict=False))
                stop = members[len(bad)] if len(bad) < len(members) else stop
        if stop < len(decoded.messages):
            decoded = decoder.decode(decoded.messages[:stop])
        decoded.faults.update({index: faults[index] for index in decoded.faults.keys() & faults.keys()})
        # What JSON messages add depends on which of them are decoded together.
        is_open = any(isinstance(fault, UnknownFields) for fault in decoded.faults.values())
        return self._up_to_extension(decoder, decoded) if is_open else decoded

    def _try_extension(
        self, part: str, writer: SchemaSource, messages: Messages, is_first: bool
    ) -> list[Fault]:
        """The faults of the messages that are bad even so, up to the first that may be good."""
        if (part, writer) not in self._candidates:
            self._candidates[part, writer] = self._extended(part, writer)
        if isinstance(candidate := self._candidates[part, writer], Fault):
            return [candidate] * len(messages)
        proposed, decoder = candidate
        faults, bad = decoder.decode(messages).faults, list[Fault]()
        while (fault := faults.get(len(bad))) and not isinstance(fault, UnknownFields):
            bad.append(fault)
        if is_first and not bad:
            raise SchemaOutgrown(proposed)
        return bad

    def _extended(self, part: str, writer: SchemaSource) -> tuple[ReaderSchema, Decoder] | Fault:
        assert self.reader is not None
        value, key = self._load(self.reader)
        try:
            if key and part == "key":
                key = key._replace(reader=key.reader.extended(writer))
            else:
                value = value._replace(reader=value.reader.extended(writer))
            proposed = self._describe(value, key, self.reader)
            extend(self.reader.features, proposed.features, evolves=True)
            if (proposed.value, proposed.key) == (self.reader.value, self.reader.key):
                raise SchemaError("it has fields that cannot become features")
            return proposed, self.batch_decoder(proposed)
        except (SchemaError, ConfigError) as error:
            cause = error if isinstance(error, SchemaError) else SchemaError(str(error))
            return schema_fault(cause, "its schema cannot extend the dataset's: ")

    def _reject_all(self, messages: Messages) -> Decoded:
        """With no reader, `propose` has found every message bad, or else every key."""
        faults = {}
        if self._keys and self._values.choose(None, messages):
            tried = [(index, _NO_KEY) for index in np.flatnonzero(~messages.is_tombstone).tolist()]
            keys = self._keys.try_each(keys_as_values(messages))
            found = dict(tried) | {
                i: key_fault(each) if isinstance(each, Fault) else each for i, each in keys
            }
        else:
            found = dict(self._values.try_each(messages))
        for index, fault in found.items():
            if not isinstance(fault, Fault):  # Its schema has only just been registered.
                raise SchemaPending("a schema has appeared since the reader was looked for")
            faults[index] = fault
        no_rows, no_schemas = np.empty(0, np.int64), np.full(len(messages), SKIP)
        return Decoded(messages, Batch.blank(self.layout), no_rows, faults, [], no_schemas)


def _in_schemas(value: Choice, key: Choice | None) -> FeatureSet:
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
