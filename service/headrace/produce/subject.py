"""A topic's subject in the schema registry, as a producer uses it."""

import logging
import time
from collections.abc import Callable
from functools import cached_property, partial
from http import HTTPStatus
from typing import TypeVar

from confluent_kafka.schema_registry import RegisteredSchema, Schema, SchemaReference, SchemaRegistryError

from headrace.config import TopicConfig
from headrace.decode.confluent_registry import IncompleteSchema, ServerError, Version, context_of, outage_for
from headrace.decode.format import SchemaSource
from headrace.decode.registry import Registry, subject_of
from headrace.errors import AccessDenied, ConfigError, HeadraceError, SchemaError, SchemaPending

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

OUTAGE_TIMEOUT_SECONDS = 30
"""A registry answers for some seconds before it has a leader, and only a leader takes a schema."""
_RETRY_SECONDS = 0.5


class GlueSubject:
    """Glue checks a new version in the background, so none is registered: records take the latest."""

    def __init__(self, registry: Registry, topic: str, config: TopicConfig) -> None:
        self.name = subject_of(topic, config)
        if (latest := registry.glue.latest(self.name, config.format)) is None:
            raise ConfigError(
                f"{registry.glue} has no schema {self.name!r}, and `produce` registers none there. "
                "Create it in Glue, or set the topic's `subject` to a schema's name"
            )
        self.latest, self.version_id = latest


class Subject:
    def __init__(self, registry: Registry, topic: str, config: TopicConfig) -> None:
        self.name = subject_of(topic, config)
        self._registry, self._config = registry.confluent, config

    @property
    def latest(self) -> SchemaSource | None:
        return self._latest.source if self._latest else None

    def id_of(self, source: SchemaSource, schema_type: str) -> int:
        """The id that messages carry. The schema is registered, unless it is the subject's latest."""
        return self._retry(partial(self._id_of, source, schema_type))

    @cached_property
    def _latest(self) -> Version | None:
        latest = self._retry(partial(self._registry.latest, self.name, self._config.format))
        if latest and latest.source.warnings:
            logger.warning(
                "warning: %s has encryption or migration rules, and `produce` runs none", self.name
            )
        return latest

    def _id_of(self, source: SchemaSource, schema_type: str) -> int:
        latest = vars(self).get("_latest")
        if latest and source == latest.source:
            schema_id, version = latest.id, latest.number
        else:
            registered = self._register_with_references(source, schema_type)
            schema_id, version = registered.schema_id, registered.version
        if not isinstance(schema_id, int):
            raise HeadraceError(f"the registry gave no id for the schema of {self.name}")
        if self._config.framing == "apicurio" and self._config.apicurio.id_kind == "global":
            return self._registry.global_id(self.name, version)
        return schema_id

    def _register_with_references(self, source: SchemaSource, schema_type: str) -> RegisteredSchema:
        references: list[SchemaReference] = []
        for name, text in source.references:
            # The registry looks for a reference in the context of the schema that makes it.
            target = self._register(context_of(self.name) + name, Schema(text, schema_type, list(references)))
            references.append(SchemaReference(name, name, target.version))
        return self._register(self.name, Schema(source.text, schema_type, references))

    def _register(self, subject: str, schema: Schema) -> RegisteredSchema:
        """Look first, since many producers may read a registry but not write to it."""
        if found := self._look_up(subject, schema):
            return found
        self._registry.client.register_schema(subject, schema)
        # What the client remembers of a registration lacks the version.
        self._registry.client.clear_caches()  # type: ignore[no-untyped-call]
        if found := self._look_up(subject, schema):
            return found
        raise SchemaPending(f"the registry took the schema for {subject}, and does not show it")

    def _look_up(self, subject: str, schema: Schema) -> RegisteredSchema | None:
        try:
            return self._registry.client.lookup_schema(subject, schema)
        except SchemaRegistryError as error:
            if error.http_status_code != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _retry(self, attempt: Callable[[], _Result]) -> _Result:
        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        while True:
            try:
                return self._explaining_refusals(attempt)
            except (ServerError, SchemaPending, IncompleteSchema):
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    def _explaining_refusals(self, attempt: Callable[[], _Result]) -> _Result:
        try:
            return attempt()
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise AccessDenied("registry", f"HTTP {status} for the subject {self.name}") from None
            if status in (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise SchemaError(
                    f"the registry refused the schema for {self.name}: {error.error_message}"
                ) from None
            raise outage_for(error) from None
        except HeadraceError:
            raise
        except Exception as error:  # Versions of the client raise from different HTTP and OAuth libraries.
            raise outage_for(error) from None
