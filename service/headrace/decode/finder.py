"""Finds the schemas that one topic's messages name, and its subject's latest."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import islice
from time import monotonic, sleep
from typing import Literal, TypeVar
from uuid import UUID

from cachetools import LRUCache, TTLCache

from headrace.config import TopicConfig
from headrace.decode.answers import Forbidden
from headrace.decode.avro.files import sources_by_fingerprint
from headrace.decode.confluent_registry import MAX_ID, IncompleteSchema, Version
from headrace.decode.format import SchemaSource
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.decode.glue_registry import GlueVersion, type_paths
from headrace.decode.registry import Registry, subject_of
from headrace.errors import AccessDenied, ConfigError, Fault, Outage, Reason, SchemaPending
from headrace.text import printable

_Result = TypeVar("_Result")
_Range = Literal["next", "near", "far", "guid", "junk"]

_NEXT_IDS, _NEAR_IDS, _FAR_IDS = 10, 1000, 2**24
_SECONDS_BETWEEN_FAILED_WAITS = 600
_MOST_KEYS = 10_000
_RETRY_SECONDS = 0.5


class GracePeriod:
    """Decides how long to go on asking for a schema, or a subject, that the registry says it lacks.

    A registry that is starting, or behind its leader, says so of good ids. Misframed messages name ids that
    no registry will ever have. Ids are given in sequence, so those near a known one are the likely ones.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._highest_id = 0
        self._deadlines: dict[WriterKey | str, float] = {}
        self._given_up: LRUCache[WriterKey | str, bool] = LRUCache(_MOST_KEYS)
        self._no_wait_until: dict[_Range, float] = {}

    def found(self, key: WriterKey | str) -> None:
        self._deadlines.pop(key, None)
        self._given_up.pop(key, None)
        if isinstance(key, WriterKey) and isinstance(key.value, int):
            self._highest_id = max(self._highest_id, key.value)

    def should_wait(self, key: WriterKey | str, asked_at: float, exists: bool = False) -> bool:
        """Call it when the registry lacks the schema or, if the schema `exists`, a part of it."""
        if not self._begin(key, "next" if exists else self._range(key)):
            return False
        if asked_at < self._deadlines[key] and self._seconds:
            return True
        if not exists:
            self._no_wait_until[self._range(key)] = monotonic() + _SECONDS_BETWEEN_FAILED_WAITS
        self._give_up(key)
        return False

    def begin(self, keys: Iterable[WriterKey]) -> None:
        """Start the clocks of a batch's other ids, so that all of them cost one wait."""
        for key in islice(keys, max(0, _MOST_KEYS - len(self._deadlines))):
            self._begin(key, self._range(key))

    def give_up_unlikely(self) -> None:
        for key in [key for key in self._deadlines if self._range(key) != "next"]:
            self._give_up(key)

    def restart(self) -> None:
        """After an outage, since a registry that has just come back is the likeliest to be behind."""
        self._deadlines.clear()

    def _begin(self, key: WriterKey | str, where: _Range) -> bool:
        if key not in self._deadlines:
            is_spent = where != "next" and monotonic() < self._no_wait_until.get(where, 0)
            if where == "junk" or is_spent or self._given_up.get(key):
                return False
            self._deadlines[key] = monotonic() + self._seconds
        return True

    def _give_up(self, key: WriterKey | str) -> None:
        del self._deadlines[key]
        self._given_up[key] = True

    def _range(self, key: WriterKey | str) -> _Range:
        if isinstance(key, str):
            return "next"
        if isinstance(key.value, bytes):
            return "guid"
        distance = abs(key.value - self._highest_id)
        if key.value == 0 or distance >= _FAR_IDS:
            return "junk"
        return "next" if distance <= _NEXT_IDS else "near" if distance <= _NEAR_IDS else "far"


def retry_pending(attempt: Callable[[], _Result]) -> _Result:
    """For a caller with nothing else to do. It ends, because every wait does."""
    while True:
        try:
            return attempt()
        except SchemaPending:
            sleep(_RETRY_SECONDS)


logger = logging.getLogger(__name__)

_Found = TypeVar("_Found")

UNKNOWN_ID_SECONDS = 30
_MOST_UNKNOWN_IDS = 10_000
_CACHE_BYTES = 32 * 2**20
_LEAST_ENTRY_BYTES = 4 * 2**10
_MOST_WARNINGS = 100
_LABEL_CHARS = 16
_LEAST_MISFRAMED = 10


class SchemaFinder:
    def __init__(self, topic: str, config: TopicConfig, registry: Registry | None) -> None:
        self.warnings: list[str] = []
        """About the schemas found so far. Each is also logged, once."""
        self._topic, self._config, self._registry = topic, config, registry
        self._subject = subject_of(topic, config)
        is_single_object = config.framing == "single-object"
        self._by_fingerprint = sources_by_fingerprint(config.schema_paths) if is_single_object else {}
        self._grace = GracePeriod(registry.grace_seconds if registry else 0)
        self._found: LRUCache[WriterKey, SchemaSource] = LRUCache(_CACHE_BYTES, _size_bytes)
        self._missing: TTLCache[WriterKey, Fault] = TTLCache(_MOST_UNKNOWN_IDS, UNKNOWN_ID_SECONDS)

    def find(self, key: WriterKey) -> SchemaSource | Fault | None:
        """None where the framing names no schema. Raises SchemaError or Outage."""
        match key.kind, key.value:
            case "configured", _:
                return None
            case "inline", bytes(text):
                return SchemaSource(text.decode(errors="replace"))
            case "fingerprint", bytes(fingerprint):
                return self._by_fingerprint.get(fingerprint) or _unknown(key, "the files in `schema`")
        schema = _schema_key(key)
        found = self._found.get(schema) or self.known_fault(schema) or self._look_up(schema)
        if isinstance(found, Fault):
            return found
        if key.kind == "glue" and key.message_indexes:
            return _glue_type(found, *key.message_indexes)
        return replace(found, message_indexes=key.message_indexes)

    def known_fault(self, key: WriterKey) -> Fault | None:
        """Why there is no such schema, if that can be told without a request."""
        if key.kind == "id" and isinstance(key.value, int) and key.value > MAX_ID:
            return _unknown(key, "the registry")
        return self._missing.get(_schema_key(key))

    def latest(self) -> SchemaSource | None:
        """None if the first good message must give the reader schema. Raises SchemaError or Outage."""
        if self._registry is None:
            return None
        is_named = self._config.subject is not None
        is_glue = self._config.framing == "glue"
        registry = self._registry.glue if is_glue else self._registry.confluent

        def request() -> Version | GlueVersion | None:
            return registry.latest(self._subject, self._config.format)

        try:
            # Many topics have no subject of the default name, so only a configured one is waited for.
            latest = self._ask(self._subject, request, waits_if_missing=is_named)
        except Forbidden:
            cause = f"these credentials may not read the subject {self._subject!r}"
            if is_named:
                raise AccessDenied("registry", f"{cause}; allow that, or set `schema`") from None
            self.warn(f"{cause}, so the first good message gives the reader schema")
            return None
        if latest is None:
            if is_named:
                where = registry if is_glue else "the registry"
                raise ConfigError(f"topics.{self._topic}.subject: {where} has no {self._subject!r}")
            return None
        if isinstance(latest, Version) and latest.id and not self._uses_global_ids:
            self._grace.found(WriterKey("id", latest.id))
        self.warn(*latest.source.warnings)
        return latest.source

    def wait_together(self, batch: Unframed) -> None:
        """Call it with the whole batch when one of its schemas is pending."""
        self._grace.begin(key for key in map(_schema_key, batch.keys) if key not in self._found)
        # A wrong `framing` is to be reported now, and not after a wait for ids that are only its side effect.
        if not self._found and len(batch.faults) >= max(_LEAST_MISFRAMED, len(batch.bodies) / 2):
            self._grace.give_up_unlikely()

    @property
    def _uses_global_ids(self) -> bool:
        return self._config.framing == "apicurio" and self._config.apicurio.id_kind == "global"

    def _look_up(self, key: WriterKey) -> SchemaSource | Fault:
        try:
            source = self._ask(key, partial(self._fetch, key))
        except IncompleteSchema as error:
            fault = Fault(Reason.INCOMPATIBLE_SCHEMA, f"writer schema {label(key)}: {error}")
        else:
            if source is not None:
                self._found[key] = source
                self.warn(*source.warnings)
                return source
            where = "the registry, or these credentials may not read it"
            if key.kind == "glue" and self._registry:
                where = f"this AWS account's Glue registries in {self._registry.glue.region}"
            fault = _unknown(key, where)
        self._missing[key] = fault
        return fault

    def _ask(
        self, key: WriterKey | str, request: Callable[[], _Found | None], waits_if_missing: bool = True
    ) -> _Found | None:
        """Raises SchemaPending while it is too early to believe that the registry lacks something."""
        asked_at = monotonic()
        try:
            found = request()
        except Outage as error:
            if not isinstance(error, Forbidden):  # A refused subject is asked for again at every retry.
                self._grace.restart()
            raise
        except IncompleteSchema as error:
            if self._grace.should_wait(key, asked_at, exists=True):
                raise SchemaPending(f"{_name(key)}: {error}") from None
            raise
        if found is not None:
            self._grace.found(key)
        elif waits_if_missing and self._grace.should_wait(key, asked_at):
            raise SchemaPending(f"the registry does not have {_name(key)} yet")
        return found

    def _fetch(self, key: WriterKey) -> SchemaSource | None:
        match key.kind, key.value, self._registry:
            case "id", int(schema_id), Registry() as registry:
                return registry.confluent.by_id(schema_id, self._subject, self._config.format)
            case "guid", bytes(guid), Registry() as registry:
                return registry.confluent.by_guid(UUID(bytes=guid), self._subject, self._config.format)
            case "global-id", int(global_id), Registry() as registry:
                return registry.confluent.by_global_id(global_id)
            case "glue", bytes(version_id), Registry() as registry:
                return registry.glue.by_version(UUID(bytes=version_id), self._config.format)
        raise AssertionError("the config demands a registry for this framing")

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(warning)
                logger.warning("%s: %s", self._topic, warning)


def label(key: WriterKey) -> str:
    """How logs, metrics and the commit log name a writer schema."""
    match key.kind, key.value:
        case "guid" | "glue", bytes(guid):
            return str(UUID(bytes=guid))
        case "fingerprint", bytes(fingerprint):
            return fingerprint.hex()
        case "inline", bytes(text):
            return sha256(text).hexdigest()[:_LABEL_CHARS]
    return "configured" if key.kind == "configured" else str(key.value)


def _glue_type(source: SchemaSource, position: int) -> SchemaSource | Fault:
    if position >= len(paths := type_paths(source.text)):
        return Fault(Reason.BAD_INDEX, f"the message index {position} names no type in its schema")
    return replace(source, message_indexes=paths[position])


def _name(key: WriterKey | str) -> str:
    return f"the subject {printable(key)}" if isinstance(key, str) else f"schema {label(key)}"


def _schema_key(key: WriterKey) -> WriterKey:
    return WriterKey(key.kind, key.value) if key.message_indexes else key


def _unknown(key: WriterKey, where: str) -> Fault:
    return Fault(Reason.UNKNOWN_SCHEMA, f"schema {label(key)} is not in {where}")


def _size_bytes(source: SchemaSource) -> int:
    size = len(source.text) + sum(len(text) for _, text in source.references)
    return min(_LEAST_ENTRY_BYTES + size, _CACHE_BYTES)
