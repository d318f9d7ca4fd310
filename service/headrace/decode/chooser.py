"""Chooses the reader schema of a topic's values, or of its keys."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from headrace.config import FeaturesConfig, TopicConfig
from headrace.decode.batch import BatchDecoder
from headrace.decode.finder import SchemaFinder, retry_pending
from headrace.decode.format import Reader, SamplingFormat, SchemaSource, UnknownFields, schema_fault
from headrace.decode.formats import load_format
from headrace.decode.framing.unframe import unframe
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.decode.registry import Registry
from headrace.decode.writers import SchemaOrigin
from headrace.errors import Fault, IncompatibleSchema, OtherType, Reason, SchemaError
from headrace.features.feature import SchemaText
from headrace.features.select import select_features
from headrace.messages import Messages


class Choice(NamedTuple):
    reader: Reader
    inferred: bool


class ReaderChooser:
    def __init__(
        self,
        topic: str,
        config: TopicConfig,
        registry: Registry | None,
        most_lookups: int | None,
        extends: bool,
    ) -> None:
        self.config, self._most_lookups, self._extends = config, most_lookups, extends
        self._topic, self._uses_registry = topic, config.uses_registry and registry is not None
        self.finder = SchemaFinder(topic, config, registry if config.uses_registry else None)
        # Where messages name their own fields, `evolve` makes the format itself ask for an extension.
        names_fields = config.format in ("json", "example")
        self._format = load_format(config.model_copy(update={"evolve": extends}) if names_fields else config)

    @cached_property
    def configured(self) -> Reader | None:
        return self._format.configured()

    @cached_property
    def origin(self) -> SchemaOrigin:
        configured = None if self.config.uses_registry or not self.configured else self.configured.source
        return SchemaOrigin(
            self._topic, self.config, self.finder, configured, self._most_lookups, self._extends
        )

    def load(self, schema: SchemaText) -> Choice:
        return Choice(self._format.reader(schema.text), schema.inferred)

    def choose(self, pinned: SchemaText | None, messages: Messages | None) -> Choice | None:
        """In order: the configured schema, the pinned one, the subject's latest, a good message's.

        Under `evolve`, the configured one extends the pinned one. Without messages, which is at start-up, it
        waits for a pending subject by itself. Raises SchemaError.
        """
        pinned = pinned if pinned and pinned.format == self.config.format else None
        if self.configured and pinned and self.config.evolve:
            return Choice(self.load(pinned).reader.extended(self.configured.source), inferred=False)
        if self.configured:
            return Choice(self.configured, inferred=False)
        if pinned:
            return self.load(pinned)
        reader = retry_pending(self._subjects_latest) if messages is None else self._subjects_latest()
        if reader is None and messages is not None:
            reader = self._from_messages(messages)
        return None if reader is None else Choice(reader, inferred=True)

    def bare_bodies(self, messages: Messages) -> list[bytes]:
        """The bodies that neither name a schema nor carry one, if one can be inferred from them."""
        if not self.config.infers_schema:
            return []
        unframed = unframe(messages, self.config)
        bodies, plan = unframed.bodies, unframed.keys.get(WriterKey("configured"))
        bare = np.flatnonzero(bodies.plans == plan).tolist()
        return [bodies.data[bodies.starts[index] : bodies.ends[index]] for index in bare]

    def try_each(self, messages: Messages) -> Iterator[tuple[int, Reader | Fault]]:
        """For each message but a tombstone, the reader that it would give or why it gives none."""
        candidates: dict[WriterKey, tuple[Reader, BatchDecoder]] = {}
        for index in np.flatnonzero(~messages.is_tombstone).tolist():
            message = messages[index : index + 1].compact()
            try:
                reader, decoder = self._candidate(unframe(message, self.config), candidates)
                found = decoder.decode(message).faults.get(0)
                yield index, reader if found is None or isinstance(found, UnknownFields) else found
            except Fault as fault:
                yield index, fault
            except SchemaError as error:
                is_damage = not self._uses_registry and not isinstance(error, IncompatibleSchema)
                yield index, Fault(Reason.MALFORMED, str(error)) if is_damage else schema_fault(error)

    def writer_named(self, schema_id: str) -> SchemaSource | None:
        """By the registry id that the commit log gives it. None for any other name, or if it is gone."""
        if not self._uses_registry or not schema_id.isdecimal():
            return None
        is_global = self.config.framing == "apicurio" and self.config.apicurio.id_kind == "global"
        found = self.finder.find(WriterKey("global-id" if is_global else "id", int(schema_id)))
        return None if isinstance(found, Fault) else found

    def _from_messages(self, messages: Messages) -> Reader | None:
        """A schema that a good message names or carries, and failing that one that is inferred."""
        bare = self.bare_bodies(messages)
        if len(bare) < np.count_nonzero(~messages.is_tombstone):
            for _, found in self.try_each(messages):
                if not isinstance(found, Fault):
                    return found
        return cast(SamplingFormat, self._format).infer_from_sample(bare) if bare else None

    def _subjects_latest(self) -> Reader | None:
        source = self.finder.latest()
        try:
            return None if source is None else self._format.infer(source, None)
        except Fault:  # A Protobuf file with several types: only a message can say which.
            return None
        except OtherType:
            if self.config.other_types is None:
                raise
            return None

    def _candidate(
        self, unframed: Unframed, known: dict[WriterKey, tuple[Reader, BatchDecoder]]
    ) -> tuple[Reader, BatchDecoder]:
        if unframed.faults:
            raise unframed.faults[0]
        (key,), bodies = unframed.keys, unframed.bodies
        if key not in known or key.kind == "configured":
            if isinstance(source := self.finder.find(key), Fault):
                raise Fault(source.reason, source.detail)  # The finder's own would gather tracebacks.
            reader = self._format.infer(source, bodies.data[bodies.starts[0] : bodies.ends[0]])
            features = select_features(reader.features, FeaturesConfig())
            origin = replace(self.origin, most_lookups=None, extends=False)
            known[key] = reader, BatchDecoder(origin, reader, features, lenient=True)
        return known[key]
