"""The long-lived decoder of one topic: it proposes a reader schema, decodes with it, and sees it outgrown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
from cachetools import LRUCache

from headrace.config import TopicConfig
from headrace.decode.batch import BatchDecoder
from headrace.decode.chooser import Choice, ReaderChooser
from headrace.decode.feature_chooser import FeatureChooser, in_schemas
from headrace.decode.format import (
    SKIP,
    OtherTypeFault,
    SchemaSource,
    UnknownFields,
    schema_fault,
)
from headrace.decode.framing.unframe import unframe
from headrace.decode.keys import KeyedDecoder, key_fault, keys_as_values
from headrace.decode.registry import Registry
from headrace.decode.writers import WriterSummary
from headrace.errors import ConfigError, Fault, Reason, SchemaError, SchemaPending
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.evolve import extend
from headrace.features.feature import (
    FeatureSet,
    LogicalType,
    ReaderSchema,
    SchemaText,
)
from headrace.features.overrides import Overrides, without_bad_rows
from headrace.features.select import (
    is_from_steps,
)
from headrace.messages import NO_MESSAGES, Messages
from headrace.steps.row_steps import BoundSteps, StepRunner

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
        self._features = FeatureChooser(topic, config)
        self.steps = self._features.steps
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
                    return value and self._features.describe(value, None, pinned)
                key = choose(self._keys, pinned.key if pinned else None)
                return key and self._features.describe(value, key, pinned)
        except SchemaError as error:
            raise ConfigError(f"topics.{self.topic}: the reader schema cannot be used: {error}") from None

    def with_units_of(self, pinned: ReaderSchema, schema_ids: Sequence[str]) -> ReaderSchema:
        """Take each unit from the first of these writers that has it, since the first release stored none."""
        reader, units = self._values.load(pinned.value).reader, dict[str, LogicalType]()
        inputs = Overrides(in_schemas(*self._load(pinned)), pinned.features, {}).inputs
        decoder = reader.decoder(Layout(inputs), self.config.limits, inferred=True)
        for schema_id in schema_ids:
            with suppress(SchemaError):
                if writer := self._values.writer_named(schema_id):
                    units = {**decoder.compile(writer).time_units, **units}
        return replace(pinned, known_units=units)

    def left_out(self, schema: ReaderSchema) -> list[str]:
        """The features that the schema gives only when asked, and that nobody has asked for."""
        return self._features.left_out(*self._load(schema), schema.features)

    def unmatched(self, schema: ReaderSchema) -> list[str]:
        """The names and globs in the settings that await their fields."""
        return self._features.unmatched(*self._load(schema))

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
        return self._features.bind(*self._load(schema), schema)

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
        overrides = Overrides(in_schemas(value, key), features, self._features.fits(value, key))
        values = partial(BatchDecoder, self._values.origin, value.reader, lenient=self._is_lenient(value))
        decoder = (
            values(overrides.inputs)
            if self._keys is None or key is None
            else KeyedDecoder(self._keys.origin, key.reader, overrides.inputs, self._is_lenient(key), values)
        )
        return OverridingDecoder(decoder, overrides) if overrides.are_needed else decoder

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
            proposed = self._features.describe(value, key, self.reader)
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
