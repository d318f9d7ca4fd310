"""A topic's subject in the schema registry, as a producer uses it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus

from confluent_kafka.schema_registry import RegisteredSchema, Schema, SchemaReference, SchemaRegistryError

from headrace.config import TopicConfig
from headrace.decode.format import SchemaSource
from headrace.decode.registry import Registry
from headrace.errors import AccessDenied, HeadraceError, Outage, SchemaError


class Subject:
    def __init__(self, registry: Registry, topic: str, config: TopicConfig) -> None:
        self.name = config.subject or f"{topic}-value"
        self._registry, self._config = registry, config

    @cached_property
    def latest(self) -> SchemaSource | None:
        return self._registry.latest(self.name, self._config.format)

    def id_of(self, source: SchemaSource, schema_type: str) -> int:
        """The id that messages carry. The schema is registered, unless it is the subject's latest."""
        with self._refusals():
            registered = self._version_of(source, schema_type)
            if self._config.framing == "apicurio" and self._config.apicurio.id_kind == "global":
                return self._registry.global_id(self.name, registered.version)
        assert registered.schema_id is not None
        return registered.schema_id

    def _version_of(self, source: SchemaSource, schema_type: str) -> RegisteredSchema:
        if source == vars(self).get("latest"):
            # The client answers from its cache, so this is the very version that `latest` fetched.
            return self._registry.client.get_version(self.name, "latest")
        references: list[SchemaReference] = []
        for name, text in source.references:
            version = self._register(name, Schema(text, schema_type, list(references))).version
            references.append(SchemaReference(name, name, version))
        return self._register(self.name, Schema(source.text, schema_type, references))

    def _register(self, subject: str, schema: Schema) -> RegisteredSchema:
        """Look first, since many producers may read a registry but not write to it."""
        client = self._registry.client
        try:
            return client.lookup_schema(subject, schema)
        except SchemaRegistryError as error:
            if error.http_status_code != HTTPStatus.NOT_FOUND:
                raise
        client.register_schema(subject, schema)
        # What the client remembers of a registration lacks the version.
        client.clear_caches()  # type: ignore[no-untyped-call]
        return client.lookup_schema(subject, schema)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise AccessDenied("registry", f"HTTP {status} for the subject {self.name}") from None
            if status in (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise SchemaError(
                    f"the registry refused the schema for {self.name}: {error.error_message}"
                ) from None
            raise Outage("registry", f"it answered HTTP {status}") from None
        except HeadraceError:
            raise
        except Exception as error:  # Versions of the client raise from different HTTP and OAuth libraries.
            raise Outage("registry", f"{type(error).__name__}: {error}") from None
