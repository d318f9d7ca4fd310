"""The writer schemas of one topic, each fetched and compiled once."""

import logging
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, NamedTuple
from uuid import UUID

from cachetools import LRUCache, TTLCache

from headrace.config import TopicConfig
from headrace.decode.avro.files import sources_by_fingerprint
from headrace.decode.format import BodyDecoder, Plan, SchemaSource
from headrace.decode.framing.unframed import WriterKey
from headrace.decode.registry import Registry
from headrace.errors import Fault, IncompatibleSchema, Reason, SchemaError
from headrace.text import printable

log = logging.getLogger(__name__)

UNKNOWN_ID_SECONDS = 30
_CACHE_BYTES = 32 * 2**20
_LEAST_ENTRY_BYTES = 32 * 2**10
_MOST_UNKNOWN_IDS = 10_000
_LABEL_CHARS = 16


class WriterSummary(NamedTuple):
    id: str
    dropped_fields: tuple[str, ...]
    problem: str | None


@dataclass
class Writer:
    id: str
    plan: Plan | Fault
    size_bytes: int = 0


class SchemaFinder:
    def __init__(self, config: TopicConfig, registry: Registry | None) -> None:
        self._format, self._registry = config.format, registry
        is_single_object = config.framing == "single-object"
        self._by_fingerprint = sources_by_fingerprint(config.schema_paths) if is_single_object else {}
        self._unknown: TTLCache[WriterKey, None] = TTLCache(_MOST_UNKNOWN_IDS, UNKNOWN_ID_SECONDS)

    def find(self, key: WriterKey) -> SchemaSource | None:
        """None where the framing names no schema. Raises Fault, SchemaError or Outage."""
        if key.kind == "configured":
            return None
        schema = key._replace(message_indexes=())
        if schema not in self._unknown:
            if source := self._fetch(key):
                return replace(source, message_indexes=key.message_indexes)
            self._unknown[schema] = None
        where = "the files in `schema`" if key.kind == "fingerprint" else "the registry"
        raise Fault(Reason.UNKNOWN_SCHEMA, f"schema {label(key)} is not in {where}")

    def _fetch(self, key: WriterKey) -> SchemaSource | None:
        match key.kind, key.value, self._registry:
            case "inline", bytes(text), _:
                return SchemaSource(text.decode(errors="replace"))
            case "fingerprint", bytes(fingerprint), _:
                return self._by_fingerprint.get(fingerprint)
            case "id", int(schema_id), Registry() as registry:
                return registry.by_id(schema_id, self._format)
            case "guid", bytes(guid), Registry() as registry:
                return registry.by_guid(UUID(bytes=guid), self._format)
            case "global-id", int(global_id), Registry() as registry:
                return registry.by_global_id(global_id)
        raise AssertionError("the config demands a registry for this framing")


def label(key: WriterKey) -> str:
    """How logs, metrics and the commit log name a writer schema."""
    match key.kind, key.value:
        case "guid", bytes(guid):
            return str(UUID(bytes=guid))
        case "fingerprint", bytes(fingerprint):
            return fingerprint.hex()
        case "inline", bytes(text):
            return sha256(text).hexdigest()[:_LABEL_CHARS]
    return "configured" if key.kind == "configured" else str(key.value)


class Writers:
    """A bounded cache of plans for one reader schema."""

    def __init__(self, topic: str, finder: SchemaFinder, decoder: BodyDecoder[Any]) -> None:
        self.compiles = 0
        self._topic, self._finder, self._decoder = topic, finder, decoder
        self._cache: LRUCache[WriterKey, Writer] = LRUCache(_CACHE_BYTES, lambda writer: writer.size_bytes)
        self._logged_fields: LRUCache[str, None] = LRUCache(_MOST_UNKNOWN_IDS)

    def __contains__(self, key: WriterKey) -> bool:
        return key in self._cache

    def get(self, key: WriterKey) -> Writer:
        if key in self._cache:
            return self._cache[key]
        name, source = label(key), None
        try:
            source = self._finder.find(key)
            self.compiles += 1
            writer = Writer(name, self._decoder.compile(source))
        except Fault as fault:
            return Writer(name, fault.with_traceback(None))
        except SchemaError as error:
            # A schema inside a message that does not even parse is that message's own damage.
            damaged = key.kind == "inline" and not isinstance(error, IncompatibleSchema)
            reason = Reason.MALFORMED if damaged else Reason.INCOMPATIBLE_SCHEMA
            writer = Writer(name, Fault(reason, f"writer schema {name}: {error}"))
        writer.size_bytes = min(_LEAST_ENTRY_BYTES + (len(source.text) if source else 0), _CACHE_BYTES)
        self._cache[key] = writer
        return writer

    def log_dropped_fields(self, plan: Plan) -> None:
        if new := [name for name in plan.dropped_fields if name not in self._logged_fields]:
            self._logged_fields.update(dict.fromkeys(new))
            names = printable(", ".join(new))
            log.warning(
                "%s: the reader schema lacks these written fields, so they are dropped: %s",
                self._topic,
                names,
            )

    def summaries(self) -> list[WriterSummary]:
        return [
            WriterSummary(writer.id, (), writer.plan.detail)
            if isinstance(writer.plan, Fault)
            else WriterSummary(writer.id, tuple(writer.plan.dropped_fields), None)
            for writer in list(self._cache.values())
        ]
