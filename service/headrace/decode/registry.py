"""Fetches schemas, with all that they refer to, and tells a missing schema from a registry in trouble."""

import re
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from json import dumps
from typing import Any, TypeVar
from urllib.parse import quote
from uuid import UUID

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from headrace.config import Properties
from headrace.decode.format import MAX_SCHEMA_BYTES, SchemaSource
from headrace.errors import AccessDenied, ConfigError, Outage, SchemaError
from headrace.features.places import MAX_NESTING
from headrace.text import byte_size, did_you_mean

_Answer = TypeVar("_Answer")

# The loop that polls Kafka waits for each request, and does its own retrying.
_DEFAULTS = {"timeout": "5", "max.retries": "0"}
_NUMBERS = (
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
_COMMON_KEYS = (
    *_NUMBERS,
    "basic.auth.user.info",
    "bearer.auth.credentials.source",
    "bearer.auth.token",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
)
_SCHEMA_TYPES = {"avro": ("AVRO",), "protobuf": ("PROTOBUF",), "json": ("JSON", "AVRO")}
_REQUESTS_PER_CACHE = 256
_NOT_FROM_A_REGISTRY = -1  # The client's error code for an answer that is not a registry's JSON.
_NO_SUCH_SCHEMA = (HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY)


class Registry:
    """A look-up gives None for a schema that is not there, and raises Outage when it cannot tell."""

    def __init__(self, properties: Properties) -> None:
        self._properties = properties
        self._requests = 0
        self.client = _connect(properties)

    def ping(self) -> None:
        if self._ask(lambda: self.client.get_subjects(limit=1)) is None:
            raise ConfigError("schema_registry.url: there is no Confluent-compatible API at this address")

    def by_id(self, schema_id: int, format: str) -> SchemaSource | None:
        return self._complete(self._ask(lambda: self.client.get_schema(schema_id, fmt=_form(format))), format)

    def by_guid(self, guid: UUID, format: str) -> SchemaSource | None:
        return self._complete(
            self._ask(lambda: self.client.get_schema_by_guid(str(guid), _form(format))), format
        )

    def latest(self, subject: str, format: str) -> SchemaSource | None:
        schema = self._ask(lambda: self.client.get_version(subject, "latest", fmt=_form(format)).schema)
        return self._complete(schema, format)

    def by_global_id(self, global_id: int) -> SchemaSource | None:
        transport = self._apicurio
        schema = self._ask(lambda: transport.get(f"ids/globalIds/{global_id}", {"dereference": "true"}))
        return None if schema is None else SchemaSource(dumps(schema))

    def global_id(self, subject: str, version: int | None) -> int:
        """Like `client`, it raises the client's own errors."""
        path = f"groups/default/artifacts/{quote(subject, safe='')}/versions/{version}/meta"
        return int(self._apicurio.get(path)["globalId"])

    @cached_property
    def _apicurio(self) -> Any:
        """Only Apicurio's own API knows global ids. The client's transport takes the credentials there."""
        url, replaced = re.subn(r"/apis/ccompat/v\d+", "/apis/registry/v2", self._properties["url"])
        if not replaced:
            raise ConfigError("schema_registry.url: for Apicurio's global ids, end it with /apis/ccompat/v7")
        return _connect(self._properties | {"url": url})._rest_client

    def _complete(self, schema: Schema | None, format: str) -> SchemaSource | None:
        if schema is None:
            return None
        if (schema_type := schema.schema_type or "AVRO") not in _SCHEMA_TYPES[format]:
            raise SchemaError(f"it is a {schema_type} schema, and the topic's format is {format}")
        references: dict[str, str] = {}
        self._add_references(schema, format, references, ())
        return SchemaSource(schema.schema_str or "", tuple(references.items()))

    def _add_references(
        self, schema: Schema, format: str, found: dict[str, str], path: tuple[str, ...]
    ) -> None:
        if len(path) > MAX_NESTING or sum(map(len, found.values())) > MAX_SCHEMA_BYTES:
            limits = f"{MAX_NESTING} levels or {byte_size(MAX_SCHEMA_BYTES)}"
            raise SchemaError(f"its references are past the limit of {limits}")
        for reference in schema.references or ():
            name = reference.name or ""
            if name not in found and name not in path:
                target = self._version(reference.subject or "", reference.version or 1, format)
                self._add_references(target, format, found, (*path, name))
                found[name] = target.schema_str or ""

    def _version(self, subject: str, version: int, format: str) -> Schema:
        registered = self._ask(
            lambda: self.client.get_version(subject, version, deleted=True, fmt=_form(format))
        )
        if registered is None:
            raise SchemaError(f"it refers to version {version} of {subject}, which the registry lacks")
        return registered.schema

    def _ask(self, request: Callable[[], _Answer]) -> _Answer | None:
        self._requests += 1
        if self._requests % _REQUESTS_PER_CACHE == 0:
            # Its cache of ids has no bound of its own.
            self.client.clear_caches()  # type: ignore[no-untyped-call]
        try:
            return request()
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status in _NO_SUCH_SCHEMA and error.error_code != _NOT_FROM_A_REGISTRY:
                return None
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise AccessDenied(
                    "registry", f"HTTP {status}; check the schema_registry credentials"
                ) from None
            raise Outage("registry", f"it answered HTTP {status}") from None
        except Exception as error:  # Versions of the client raise from different HTTP and OAuth libraries.
            raise Outage("registry", f"{type(error).__name__}: {error}") from None


def _form(format: str) -> str | None:
    """Protobuf schemas are asked for as descriptors, so that no .proto compiler is needed."""
    return "serialized" if format == "protobuf" else None


def _connect(properties: Properties) -> SchemaRegistryClient:
    settings: dict[str, Any] = _DEFAULTS | properties
    if not re.fullmatch(r"https?://[^,]+(, *https?://[^,]+)*", settings["url"]):
        raise ConfigError("schema_registry.url: it must start with http:// or https://")
    for key in settings.keys() & _NUMBERS:
        try:
            settings[key] = float(settings[key])
        except ValueError:
            raise ConfigError(f"schema_registry.{key}: expected a number") from None
    try:
        return SchemaRegistryClient(settings)
    except (ValueError, TypeError) as error:
        unknown = str(error).partition("Unrecognized properties: ")[2].split(", ")[0]
        raise ConfigError(f"schema_registry: {error}{did_you_mean(unknown, _COMMON_KEYS)}") from None
    except OSError as error:
        raise ConfigError(f"schema_registry: cannot load a certificate or key under ssl.*: {error}") from None
