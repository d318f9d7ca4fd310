"""Fetches schemas through Confluent's API, and tells a missing schema from a registry in trouble."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from http import HTTPStatus
from json import dumps
from typing import Any, NamedTuple
from urllib.parse import quote
from uuid import UUID

from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError

from headrace.config import Properties
from headrace.decode.answers import Answer, Forbidden, check_schema_type, parse_answer, rule_warnings
from headrace.decode.format import MAX_SCHEMA_BYTES, SchemaSource
from headrace.errors import AccessDenied, ConfigError, Outage, SchemaError
from headrace.features.naming import MAX_NESTING
from headrace.text import byte_size, did_you_mean, printable

MAX_ID = 2**31 - 1
"""An id in Confluent's API is a signed 32-bit number."""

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
_NOT_JSON = -1  # The client's error code for an answer that is not JSON.
_UNUSED_ID_PATH = "schemas/ids/0"
_CONTEXT = re.compile(r":\.[^:]*:")
_MOST_MESSAGE_CHARS = 200


class ServerError(Outage):
    """The registry is up, and answers 429 or 5xx."""


class IncompleteSchema(SchemaError):
    """The registry has the schema, but does not give all of it. It may do so later."""


class _NotFound(Exception):
    def __init__(self, error_code: object) -> None:
        self.error_code = error_code


class _NoSuchPath(Outage):
    """A 404 that says nothing of schemas: a proxy's, or that of a server with no such API."""

    def __init__(self, is_json: bool) -> None:
        super().__init__("registry", "it answered HTTP 404, and not as a registry; check schema_registry.url")
        self.is_json = is_json


class Version(NamedTuple):
    source: SchemaSource
    id: int
    number: int


class ConfluentRegistry:
    """A look-up gives None for a schema that is not there, and raises Outage when it cannot tell.

    Reads use the client's transport alone. Its methods cache without bound, and take any 200 for a schema.
    """

    def __init__(self, properties: Properties) -> None:
        self._properties = properties
        self.client = _connect(properties)

    def ping(self) -> None:
        """Needs no permission: a refusal of this one request shows that the credentials are known."""
        # Only a registry that words a missing id like a missing path is asked for a list.
        for path, query in [(_UNUSED_ID_PATH, {}), ("subjects", {"limit": "1"})]:
            try:
                _get(self.client, path, query)
            except (Forbidden, IncompleteSchema):
                pass
            except _NotFound as error:
                if error.error_code == HTTPStatus.NOT_FOUND:
                    continue
            except _NoSuchPath as error:
                if error.is_json:
                    continue
                raise
            return
        raise ConfigError("schema_registry.url: there is no Confluent-compatible API at this address")

    def by_id(self, schema_id: int, subject: str, format: str) -> SchemaSource | None:
        """Each context has its own ids, and the subject says which context is meant."""
        path, context = f"schemas/ids/{schema_id}", context_of(subject)
        answer = self._schema(path, {"subject": subject})
        # Outside the default context, a subject finds only its own ids, and the context alone finds any.
        if answer is None and (context or "/contexts/" in self._properties["url"]):
            answer = self._schema(path, {"subject": context} if context else {})
        return self._complete(answer, subject, format) if answer else None

    def by_guid(self, guid: UUID, subject: str, format: str) -> SchemaSource | None:
        """A GUID is the same in every context, so the subject's is the one for its references."""
        try:
            answer = self._schema(f"schemas/guids/{guid}", {})
        except _NoSuchPath:  # Either the registry has no GUIDs, or this raises too.
            with suppress(Forbidden, _NotFound):
                _get(self.client, _UNUSED_ID_PATH, {})
            return None
        return self._complete(answer, subject, format) if answer else None

    def latest(self, subject: str, format: str) -> Version | None:
        if (answer := self._schema(_version_path(subject, "latest"), {})) is None:
            return None
        if answer.id is None or answer.version is None:
            raise Outage("registry", "it answered with a version that has no id or no number")
        return Version(self._complete(answer, subject, format), answer.id, answer.version)

    def by_global_id(self, global_id: int) -> SchemaSource | None:
        try:
            schema = _get(self._apicurio, f"ids/globalIds/{global_id}", {"dereference": "true"})
        except _NotFound:
            return None
        if not schema or (isinstance(schema, dict) and "type" not in schema):
            raise Outage("registry", "its answer is not an Avro schema")
        return SchemaSource(dumps(schema))

    def global_id(self, subject: str, version: int | None) -> int:
        """Like `client`, it raises the client's own errors."""
        path = f"groups/default/artifacts/{quote(subject, safe='')}/versions/{version}/meta"
        return int(self._apicurio._rest_client.get(path)["globalId"])

    @cached_property
    def _apicurio(self) -> SchemaRegistryClient:
        """Only Apicurio's own API knows global ids. The client's transport takes the credentials there."""
        url, replaced = re.subn(r"/apis/ccompat/v\d+", "/apis/registry/v2", self._properties["url"])
        if not replaced:
            raise ConfigError("schema_registry.url: for Apicurio's global ids, end it with /apis/ccompat/v7")
        return _connect(self._properties | {"url": url})

    def _complete(self, answer: Answer, subject: str, format: str) -> SchemaSource:
        check_schema_type(answer.schema_type or "AVRO", format)
        references: dict[str, str] = {}
        self._add_references(answer, subject, references, ())
        source = SchemaSource(answer.schema, tuple(references.items()))
        return replace(source, warnings=rule_warnings(answer, source))

    def _add_references(
        self, answer: Answer, subject: str, found: dict[str, str], path: tuple[str, ...]
    ) -> None:
        if len(path) > MAX_NESTING or sum(map(len, found.values())) > MAX_SCHEMA_BYTES:
            limits = f"{MAX_NESTING} levels or {byte_size(MAX_SCHEMA_BYTES)}"
            raise SchemaError(f"its references are past the limit of {limits}")
        # Asked for a subject with no context, the registry may have found it in one.
        context = context_of(answer.subject or "") or context_of(subject)
        for reference in answer.references or ():
            if reference.name not in found and reference.name not in path:
                name = reference.subject if context_of(reference.subject) else context + reference.subject
                target = self._referred(name, reference.version)
                self._add_references(target, name, found, (*path, reference.name))
                found[reference.name] = target.schema

    def _referred(self, subject: str, version: int) -> Answer:
        what = f"version {version} of {printable(subject)}"
        try:
            answer = self._schema(_version_path(subject, version), {"deleted": "true"})
        except Forbidden:
            raise AccessDenied("registry", f"HTTP 403 for {what}, which a schema refers to") from None
        if answer is None:
            raise IncompleteSchema(f"it refers to {what}, which the registry lacks")
        return answer

    def _schema(self, path: str, query: dict[str, str]) -> Answer | None:
        try:
            return parse_answer(_get(self.client, path, query))
        except _NotFound:
            return None


def context_of(subject: str) -> str:
    """The prefix that puts a subject in one of Confluent's contexts, such as `:.staging:`, if it has one."""
    return match[0] if (match := _CONTEXT.match(subject)) else ""


def outage_for(error: Exception) -> Outage:
    """For any error from the client that is not about a schema."""
    if not isinstance(error, SchemaRegistryError):
        return Outage("registry", f"{type(error).__name__}: {error}")
    status = error.http_status_code
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        kind = Forbidden if status == HTTPStatus.FORBIDDEN else AccessDenied
        return kind("registry", f"HTTP {status}; check the schema_registry credentials")
    may_pass = status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return (ServerError if may_pass else Outage)("registry", f"it answered HTTP {status}")


def _version_path(subject: str, version: int | str) -> str:
    return f"subjects/{quote(subject, safe='')}/versions/{version}"


def _get(client: SchemaRegistryClient, path: str, query: dict[str, str]) -> Any:
    try:
        return client._rest_client.get(path, query)
    except SchemaRegistryError as error:
        status, code = error.http_status_code, error.error_code
        # A registry's own error code is the status, or the status and two more digits.
        is_registrys = isinstance(code, int) and status in (code, code // 100)
        if status == HTTPStatus.NOT_FOUND:
            raise (_NotFound(code) if is_registrys else _NoSuchPath(code != _NOT_JSON)) from None
        if status == HTTPStatus.UNPROCESSABLE_ENTITY and is_registrys:
            message = printable(str(error.error_message)[:_MOST_MESSAGE_CHARS])
            raise IncompleteSchema(f"the registry answered HTTP {status}: {message}") from None
        raise outage_for(error) from None
    except Exception as error:  # Versions of the client raise from different HTTP and OAuth libraries.
        raise outage_for(error) from None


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
