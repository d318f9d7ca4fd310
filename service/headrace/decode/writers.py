"""The writer schemas that a topic's messages have named, each compiled for one reader schema."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from cachetools import LRUCache

from headrace.config import TopicConfig
from headrace.decode.finder import SchemaFinder, label
from headrace.decode.format import Plan, Reader, SchemaSource, UnknownFields, schema_fault
from headrace.decode.framing.unframed import WriterKey
from headrace.decode.times import UnitChange, unit_changes
from headrace.errors import Fault, IncompatibleSchema, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.text import printable

logger = logging.getLogger(__name__)

_CACHE_BYTES = 32 * 2**20
_LEAST_ENTRY_BYTES = 32 * 2**10
_MOST_LOGGED_FIELDS = 10_000


@dataclass(frozen=True)
class SchemaOrigin:
    """Where the writer schemas of a topic's values, or of its keys, come from."""

    topic: str
    config: TopicConfig
    finder: SchemaFinder
    configured: SchemaSource | None = None
    """The writer's schema wherever the framing names none."""
    most_lookups: int | None = None
    extends: bool = False
    """Whether a writer that has more than the reader gets the fault UnknownFields."""


@runtime_checkable
class TitledReader(Protocol):
    """A Reader in a language where the names of types are free text, and so do not refuse a writer."""

    def other_type_warning(self, writer: SchemaSource) -> str | None:
        """If the writer seems to be of another type."""


class WriterSummary(NamedTuple):
    id: str
    dropped_fields: tuple[str, ...]
    problem: str | None


@dataclass
class WriterSchema:
    id: str
    plan: Plan | Fault
    unit_changes: list[UnitChange] = field(default_factory=list)
    size_bytes: int = 0


class WriterSchemas:
    """A bounded cache of plans for one reader schema."""

    def __init__(self, origin: SchemaOrigin, reader: Reader, layout: Layout, lenient: bool) -> None:
        self.compiles = 0
        self.decoder = reader.decoder(layout, origin.config.limits, lenient)
        self._origin, self._reader, self._features = origin, reader, layout.features
        self._cache: LRUCache[WriterKey, WriterSchema] = LRUCache(
            _CACHE_BYTES, lambda writer: writer.size_bytes
        )
        self._logged_fields: LRUCache[str, None] = LRUCache(_MOST_LOGGED_FIELDS)

    def needs_lookup(self, key: WriterKey) -> bool:
        return key not in self._cache and self._origin.finder.known_fault(key) is None

    def get(self, key: WriterKey) -> WriterSchema:
        if key in self._cache:
            return self._cache[key]
        name = label(key)
        source: SchemaSource | None = None
        try:
            if isinstance(found := self._origin.finder.find(key), Fault):
                return WriterSchema(name, found)
            source = found or self._origin.configured
            writer = self._compile(name, source)
        except Fault as fault:
            return WriterSchema(name, fault.with_traceback(None))
        except SchemaError as error:
            # A schema inside a message that does not even parse is that message's own damage.
            damaged = key.kind == "inline" and not isinstance(error, IncompatibleSchema)
            refusal = schema_fault(error, f"writer schema {name}: ")
            writer = WriterSchema(name, Fault(Reason.MALFORMED, refusal.detail) if damaged else refusal)
        writer.size_bytes = min(_LEAST_ENTRY_BYTES + (len(source.text) if source else 0), _CACHE_BYTES)
        self._cache[key] = writer
        return writer

    def log_dropped_fields(self, plan: Plan) -> None:
        if new := [name for name in plan.dropped_fields if name not in self._logged_fields]:
            self._logged_fields.update(dict.fromkeys(new))
            config = self._origin.config
            logger.warning(
                "%s: %sthe %s lacks these written fields, so they are dropped: %s",
                self._origin.topic,
                "" if config.evolve else "`evolve` is off, and ",
                "key's reader schema" if config.part == "key" else "reader schema",
                printable(", ".join(new)),
            )

    def summaries(self) -> list[WriterSummary]:
        return [
            WriterSummary(writer.id, (), writer.plan.detail)
            if isinstance(writer.plan, Fault)
            else WriterSummary(writer.id, tuple(writer.plan.dropped_fields), None)
            for writer in list(self._cache.values())
            if not isinstance(writer.plan, UnknownFields)
        ]

    def _compile(self, name: str, source: SchemaSource | None) -> WriterSchema:
        if self._origin.extends and source and self._reader.extended(source) is not self._reader:
            return WriterSchema(name, UnknownFields(source))
        self.compiles += 1
        plan = self.decoder.compile(source)
        reader = self._reader
        if source and isinstance(reader, TitledReader) and (warning := reader.other_type_warning(source)):
            self._origin.finder.warn(f"writer schema {name}: {printable(warning)}")
        return WriterSchema(name, plan, unit_changes(plan.time_units, self._features))
