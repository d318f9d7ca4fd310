"""The long-lived decoder of one topic: it chooses the reader schema, and holds the compiled writers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from headrace.config import FeaturesConfig, TopicConfig
from headrace.decode.batch import BatchDecoder, WriterSummary
from headrace.decode.finder import SchemaFinder, retry_pending
from headrace.decode.format import SKIP, Reader
from headrace.decode.formats import load_format
from headrace.decode.framing.unframe import unframe
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.decode.registry import Registry
from headrace.errors import ConfigError, Fault, Reason, SchemaError, SchemaPending
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.evolve import with_defaults
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.features.select import select_features
from headrace.messages import Messages


class TopicDecoder:
    """Call `propose`, then `adopt` what the dataset accepts, then `decode`.

    Any of them may raise Outage. After SchemaPending, call again with the same messages.
    """

    def __init__(
        self, topic: str, config: TopicConfig, registry: Registry | None, most_lookups: int | None = None
    ) -> None:
        """`most_lookups` bounds the writer schemas that one call asks for, by leaving later messages out."""
        self.topic, self.config, self._most_lookups = topic, config, most_lookups
        self.reader: ReaderSchema | None = None
        self._registry = registry if config.uses_registry else None
        self._finder = SchemaFinder(topic, config, self._registry)
        self._format = load_format(config)
        self._decoder: BatchDecoder | None = None

    @property
    def layout(self) -> Layout:
        return self._decoder.layout if self._decoder else Layout(FeatureSet(()))

    @property
    def compiles(self) -> int:
        return self._decoder.writers.compiles if self._decoder else 0

    @property
    def warnings(self) -> list[str]:
        """About the registry's schemas that have been used so far."""
        return self._finder.warnings

    def writers(self) -> list[WriterSummary]:
        return self._decoder.writers.summaries() if self._decoder else []

    def propose(self, pinned: ReaderSchema | None, messages: Messages | None = None) -> ReaderSchema | None:
        """In order: the configured schema, the pinned one, the subject's latest, a good message's.

        Without messages, which is at start-up, it waits for a pending subject by itself.
        """
        try:
            if reader := self._format.configured():
                return self._describe(reader, pinned, inferred=False)
            if pinned and pinned.format == self.config.format:
                described = self._describe(self._format.reader(pinned.text), pinned, pinned.inferred)
                types = described.features.logical_types | pinned.features.logical_types
                return replace(described, features=described.features.with_logical_types(types))
            reader = retry_pending(self._subjects_latest) if messages is None else self._subjects_latest()
        except SchemaError as error:
            raise ConfigError(f"topics.{self.topic}: the reader schema cannot be used: {error}") from None
        if reader is None and messages is not None:
            with self._one_wait_for(messages):
                tried = self._try_each(self._to_try(messages))
                reader = next((found for _, found in tried if not isinstance(found, Fault)), None)
        return None if reader is None else self._describe(reader, pinned, inferred=True)

    def adopt(self, reader: ReaderSchema) -> None:
        if reader != self.reader:
            decoder = self.batch_decoder(reader)
            decoder.warm_up()
            decoder.writers.compiles += self.compiles
            self.reader, self._decoder = reader, decoder

    def batch_decoder(self, reader: ReaderSchema) -> BatchDecoder:
        parsed, features = self._format.reader(reader.text), reader.features
        return BatchDecoder(
            self.topic, self.config, self._finder, parsed, features, reader.inferred, self._most_lookups
        )

    def decode(self, messages: Messages) -> Decoded:
        """Covers at least the first message, and all of them short of a great size or `most_lookups`."""
        with self._one_wait_for(messages):
            if self._decoder:
                return self._decoder.decode(messages)
            return self._reject_all(self._to_try(messages))

    @contextmanager
    def _one_wait_for(self, messages: Messages) -> Iterator[None]:
        try:
            yield
        except SchemaPending:
            self._finder.wait_together(unframe(messages, self.config))
            raise

    def _describe(self, reader: Reader, pinned: ReaderSchema | None, inferred: bool) -> ReaderSchema:
        try:
            features = select_features(reader.features, self.config.features)
        except ConfigError as error:
            raise ConfigError(f"topics.{self.topic}.{error}") from None
        if pinned and any(name not in pinned.features for name in features.names):
            existing = {feature.source for feature in features if feature.name in pinned.features}
            features = with_defaults(features, reader.defaults(existing))
        return ReaderSchema(self.config.format, reader.text, inferred, features)

    def _subjects_latest(self) -> Reader | None:
        source = self._finder.latest()
        try:
            return None if source is None else self._format.infer(source, None)
        except Fault:  # A Protobuf file with several types: only a message can say which.
            return None

    def _to_try(self, messages: Messages) -> Messages:
        """With no reader, any message may cost a look-up. `propose` and `decode` must try the same ones."""
        return messages[: self._most_lookups] if self._registry else messages

    def _try_each(self, messages: Messages) -> Iterator[tuple[int, Reader | Fault]]:
        """For each message but a tombstone, the reader that it would give or why it gives none."""
        candidates: dict[WriterKey, tuple[Reader, BatchDecoder]] = {}
        for index in np.flatnonzero(~messages.is_tombstone).tolist():
            message = messages[index : index + 1].compact()
            try:
                reader, decoder = self._candidate(unframe(message, self.config), candidates)
                yield index, decoder.decode(message).faults.get(0) or reader
            except Fault as fault:
                yield index, fault
            except SchemaError as error:
                reason = Reason.MALFORMED if self._registry is None else Reason.INCOMPATIBLE_SCHEMA
                yield index, Fault(reason, str(error))

    def _candidate(
        self, unframed: Unframed, known: dict[WriterKey, tuple[Reader, BatchDecoder]]
    ) -> tuple[Reader, BatchDecoder]:
        if unframed.faults:
            raise unframed.faults[0]
        (key,), bodies = unframed.keys, unframed.bodies
        if key not in known or key.kind == "configured":
            if isinstance(source := self._finder.find(key), Fault):
                raise Fault(source.reason, source.detail)  # The finder's own would gather tracebacks.
            reader = self._format.infer(source, bodies.data[bodies.starts[0] : bodies.ends[0]])
            features = select_features(reader.features, FeaturesConfig())
            known[key] = reader, BatchDecoder(self.topic, self.config, self._finder, reader, features, True)
        return known[key]

    def _reject_all(self, messages: Messages) -> Decoded:
        """With no reader, `propose` has found every message bad."""
        faults = {}
        for index, found in self._try_each(messages):
            if not isinstance(found, Fault):  # Its schema has only just been registered.
                raise SchemaPending("a schema has appeared since the reader was looked for")
            faults[index] = found
        no_rows, no_schemas = np.empty(0, np.int64), np.full(len(messages), SKIP)
        return Decoded(messages, Batch.blank(self.layout), no_rows, faults, [], no_schemas)
