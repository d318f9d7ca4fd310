"""Fetches schemas from AWS Glue's registry."""

import os
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from headrace import aws
from headrace.config import AwsConfig
from headrace.decode.answers import Forbidden, check_schema_type
from headrace.decode.format import SchemaSource
from headrace.errors import Outage

_SCHEMA_NAME = re.compile(r"[\w$#.-]{1,255}", re.ASCII)
_UNUSED_VERSION = UUID(int=0)
_MOST_REFUSED_VERSIONS = 10
_MOST_CACHED_FILES = 64


class GlueVersion(NamedTuple):
    source: SchemaSource
    id: UUID


class _Answer(msgspec.Struct, rename="pascal"):
    schema_definition: str
    data_format: str
    schema_version_id: UUID
    version_number: int
    status: str


class GlueRegistry:
    """A look-up gives None for a schema that is not there, and raises Outage when it cannot tell.

    Nothing of AWS is touched before the first request, since a reader of another topic makes none.
    """

    def __init__(self, config: AwsConfig, servers: str = "") -> None:
        """The region of the brokers in `servers` is the last resort."""
        self._config, self._servers = config, servers
        self._client: tuple[tuple[int, aws.Keys], Any] | None = None

    def __str__(self) -> str:
        return f"Glue's registry {self._config.glue_registry!r} in {self.region}"

    @cached_property
    def region(self) -> str:
        return aws.find_region(self._config, aws.region_of_brokers(self._servers))

    def ping(self) -> None:
        """Needs no permission: a refusal of this one request shows that the credentials are known."""
        with suppress(Forbidden):
            self._get(SchemaVersionId=str(_UNUSED_VERSION))

    def by_version(self, version_id: UUID, format: str) -> SchemaSource | None:
        """A version's id finds it in any of the account's registries in the region."""
        answer = self._get(SchemaVersionId=str(version_id))
        return _source(answer, format) if answer else None

    def latest(self, name: str, format: str) -> GlueVersion | None:
        """A version that failed Glue's compatibility check keeps its number, and is passed over."""
        if not _SCHEMA_NAME.fullmatch(name):
            return None
        schema = {"RegistryName": self._config.glue_registry, "SchemaName": name}
        wanted: dict[str, int] = {"LatestVersion": True}
        for _ in range(_MOST_REFUSED_VERSIONS):
            answer = self._get(SchemaId=schema, SchemaVersionNumber=wanted)
            if answer and answer.status == "AVAILABLE":
                return GlueVersion(_source(answer, format), answer.schema_version_id)
            if answer is None or answer.version_number <= 1:
                break
            wanted = {"VersionNumber": answer.version_number - 1}
        return None

    def _get(self, **request: Any) -> _Answer | None:
        aws.require_extra("botocore", "framing glue")
        with aws.translating_errors("registry"):
            client = self._current_client()
            try:
                return _parse(client.get_schema_version(**request))
            except client.exceptions.EntityNotFoundException:
                return None
            except client.exceptions.AccessDeniedException:
                remedy = 'allow glue:GetSchemaVersion on the resource "*"'
                raise Forbidden("registry", f"Glue does not let these credentials read; {remedy}") from None

    def _current_client(self) -> Any:
        """A forked process must not share its parent's connections."""
        owner = os.getpid(), aws.current_keys(self._config, self.region)
        if self._client is None or self._client[0] != owner:
            self._client = owner, aws.open_client("glue", self.region, owner[1], self._config.glue_endpoint)
        return self._client[1]


def _parse(body: Any) -> _Answer:
    """A proxy can answer 200 with anything, which says nothing of the schema."""
    try:
        answer = msgspec.convert(body, _Answer)
    except msgspec.ValidationError as error:
        raise Outage("registry", f"Glue's answer is not a schema: {error}") from None
    if not answer.schema_definition.strip():
        raise Outage("registry", "Glue answered with an empty schema")
    return answer


def _source(answer: _Answer, format: str) -> SchemaSource:
    check_schema_type(answer.data_format, format)
    return SchemaSource(answer.schema_definition)


@lru_cache(_MOST_CACHED_FILES)
def type_paths(text: str) -> list[tuple[int, ...]]:
    """The message indexes of each type in a .proto file, in Glue's order: by full name, nested ones too."""
    from headrace.decode.protobuf.descriptors import parse_source  # Other formats need not wait for it.

    paths: dict[str, tuple[int, ...]] = {}

    def add(messages: Any, scope: str, path: tuple[int, ...]) -> None:
        for index, message in enumerate(messages):
            paths[name := f"{scope}.{message.name}"] = (*path, index)
            add(message.nested_type, name, (*path, index))

    add(parse_source(SchemaSource(text))[-1].message_type, "", ())
    return [paths[name] for name in sorted(paths)]
