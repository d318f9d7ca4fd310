"""The keys under one topic."""

import hashlib
import math
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, PositiveInt, field_validator, model_validator

from headrace.config.values import MIB, ConfigPath, Seconds, Section, Size, as_list
from headrace.text import did_you_mean

Format = Literal["avro", "protobuf", "json", "example"]
Framing = Literal["confluent", "apicurio", "glue", "single-object", "container", "length-prefixed", "none"]
MetadataName = Literal["partition", "offset", "timestamp", "key"]
Name = Annotated[str, Field(min_length=1)]
Globs = Annotated[tuple[str, ...], BeforeValidator(as_list)]
SchemaPaths = Annotated[tuple[ConfigPath, ...], BeforeValidator(as_list)]

MAX_EXPRESSION_CHARS = 100_000
MAX_ADDED_FEATURES = 200

_FRAMINGS: dict[Format, tuple[Framing, ...]] = {
    "avro": ("confluent", "apicurio", "glue", "single-object", "container", "length-prefixed", "none"),
    "protobuf": ("confluent", "glue", "length-prefixed", "none"),
    "json": ("confluent", "glue", "length-prefixed", "none"),
    "example": ("length-prefixed", "none"),
}
_WITHOUT_SCHEMA: tuple[Framing, ...] = ("none", "single-object", "length-prefixed")


def _integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _sql_text(value: Any) -> Any:
    """YAML reads `1` and `true` as values, and in SQL they mean the same."""
    return str(value) if isinstance(value, bool | int | float) else value


def _key_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Expression = Annotated[str, BeforeValidator(_sql_text), Field(min_length=1, max_length=MAX_EXPRESSION_CHARS)]
MapKeys = Annotated[tuple[Annotated[Name, BeforeValidator(_key_text)], ...], BeforeValidator(as_list)]


class Override(Section):
    shape: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] | None = None
    fit: Literal["first", "last"] | None = None
    keys: Annotated[MapKeys, Field(min_length=1)] | None = None
    dtype: Literal["int64", "float32", "float64", "timestamp"] | None = None
    name: Name | None = None
    fill: bool | int | float | str | None = None

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        if self.fit and not self.shape:
            raise ValueError("fit needs a `shape` to fit the array to")
        return self


class FeaturesConfig(Section):
    include: Globs = ()
    exclude: Globs = ()
    doubles: Literal["float32", "float64"] = "float32"
    metadata: Annotated[tuple[MetadataName, ...], BeforeValidator(as_list)] = ()
    headers: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    add: Annotated[dict[Name, Expression], Field(max_length=MAX_ADDED_FEATURES)] = {}  # noqa: RUF012
    overrides: dict[str, Override] = {}  # noqa: RUF012 - pydantic copies defaults.


class SampleConfig(Section):
    keep: Annotated[float, Field(gt=0, le=1)]
    where: Expression | None = None
    by: Name = "kafka-offset"


class SplitsConfig(Section):
    by: str
    fractions: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")], Annotated[float, Field(gt=0)]
    ]

    @field_validator("fractions")
    @classmethod
    def _check_fractions(cls, fractions: dict[str, float]) -> dict[str, float]:
        if not math.isclose(total := sum(fractions.values()), 1):
            raise ValueError(f"the fractions add up to {total:g}, not 1")
        if len(set(map(str.lower, fractions))) < len(fractions):
            raise ValueError("two names differ only in case, and some disks would give them one folder")
        return fractions


class ApicurioConfig(Section):
    """How Apicurio ids are written, which a message does not reveal. The defaults are Apicurio 3's."""

    id_kind: Literal["content", "global"] = "content"
    id_in: Literal["value", "header"] = "value"
    id_bytes: Annotated[Literal[4, 8], BeforeValidator(_integer)] = 4


class Limits(Section):
    message_size: Size = ByteSize(64 * MIB)
    decoded_size: Size = ByteSize(256 * MIB)


class ChunksConfig(Section):
    """Bounds on chunked messages that are still arriving."""

    pending_size: Size = ByteSize(256 * MIB)
    timeout_seconds: Seconds = Field(600, alias="timeout")


class KeyConfig(Section):
    format: Literal["avro", "protobuf", "json", "string"] = "avro"
    framing: Framing | None = None
    schema_paths: SchemaPaths = Field((), alias="schema")
    subject: str | None = None
    message_type: str | None = None

    @model_validator(mode="after")
    def _check_string(self) -> Self:
        has_more = self.schema_paths or self.subject or self.message_type
        if self.format == "string" and (has_more or self.framing not in (None, "none")):
            raise ValueError("format string takes no framing, schema, subject or message_type")
        if self.framing == "container":
            raise ValueError("a key holds one record, so it cannot have framing container")
        return self


class RowSettings(Section):
    """What becomes of rows once they are decoded."""

    features: FeaturesConfig = FeaturesConfig()
    time: Name | None = None
    where: Expression | None = None
    sample: SampleConfig | None = None
    splits: SplitsConfig | None = None
    folders: Literal["none", "day", "hour"] = "none"
    retain_seconds: Seconds | None = Field(None, alias="retain")

    @property
    def has_steps(self) -> bool:
        return bool(self.features.add or self.where or self.sample or self.time)


class TopicConfig(RowSettings):
    part: ClassVar[str] = "value"
    """What subjects and headers call the part of a message that these settings decode."""

    format: Format = "avro"
    framing: Framing = "confluent"
    schema_paths: SchemaPaths = Field((), alias="schema")
    subject: str | None = None
    message_type: str | None = None
    apicurio: ApicurioConfig = ApicurioConfig()
    evolve: bool = False
    envelope: Literal["none", "connect", "debezium"] = "none"
    avro_encoding: bool = False
    key: KeyConfig | None = None
    start: Literal["earliest", "latest"] | datetime = "earliest"
    on_error: Literal["dead-letter", "skip", "stop"] = "dead-letter"
    on_schema_error: Literal["stop", "dead-letter"] = "stop"
    other_types: Literal["skip", "dead-letter"] | None = None
    on_data_loss: Literal["stop", "continue"] = "stop"
    limits: Limits = Limits()
    chunks: ChunksConfig = ChunksConfig()

    @property
    def uses_registry(self) -> bool:
        """Whether the framing names schemas in a registry."""
        return self.framing in ("confluent", "apicurio", "glue")

    @property
    def infers_schema(self) -> bool:
        """Whether the reader schema may have to come from a sample of the messages' values."""
        return self.format == "json" and not self.uses_registry and not self.schema_paths

    @property
    def has_fixed_schema(self) -> bool:
        """Whether the config alone gives the reader schema, whatever a dataset has pinned."""
        return all(each.schema_paths for each in self.parts) and not self.evolve

    @property
    def parts(self) -> "tuple[TopicConfig, ...]":
        """The settings for values and, if keys have a schema, those for keys."""
        return (self, keys) if (keys := self.for_keys()) else (self,)

    @property
    def key_envelope(self) -> Literal["none", "connect"]:
        """Debezium's keys are not change events, but they too are written by Connect."""
        return "none" if self.envelope == "none" else "connect"

    def schema_digests(self) -> list[str]:
        """Of each file in `schema`, and then in `key.schema`."""
        paths = [path for part in self.parts for path in part.schema_paths]
        files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]

    def for_keys(self) -> "TopicConfig | None":
        """Settings that decode the keys as if they were values. None unless they have a schema."""
        if (key := self.key) is None or key.format == "string":
            return None
        is_like_values = self.uses_registry or (key.format == self.format and self.framing != "container")
        inherits = is_like_values and self.framing in _FRAMINGS[key.format]
        return _KeySettings.model_construct(
            format=key.format,
            framing=key.framing or (self.framing if inherits else "confluent"),
            schema_paths=key.schema_paths,
            subject=key.subject,
            message_type=key.message_type,
            apicurio=self.apicurio,
            evolve=self.evolve,
            envelope=self.key_envelope,
            avro_encoding=self.avro_encoding,
            limits=self.limits,
        )

    @model_validator(mode="before")
    @classmethod
    def _default_framing(cls, given: Any) -> Any:
        is_example = isinstance(given, dict) and given.get("format") == "example"
        return {"framing": "none", **given} if is_example else given

    @field_validator("start", mode="before")
    @classmethod
    def _parse_start(cls, start: Any) -> Any:
        if start in ("earliest", "latest"):
            return start
        try:
            moment = datetime.fromisoformat(str(start))
        except ValueError:
            hint = did_you_mean(str(start), ("earliest", "latest"))
            raise ValueError(f"use earliest, latest or a time such as 2026-01-31T12:00:00Z{hint}") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    @model_validator(mode="after")
    def _check_framings(self) -> Self:
        if self.format == "example" and self.envelope != "none":
            raise ValueError("format example has no envelope")
        if self.avro_encoding and (self.format != "json" or self.envelope != "none" or self.infers_schema):
            raise ValueError("avro_encoding is for format json with an Avro schema and no envelope")
        for each in self.parts:
            if problem := _framing_problem(each):
                raise ValueError(problem if each is self else f"key: {problem}")
        return self


class _KeySettings(TopicConfig):
    part: ClassVar[str] = "key"


def _framing_problem(config: TopicConfig) -> str | None:
    if config.framing not in _FRAMINGS[config.format]:
        *others, last = _FRAMINGS[config.format]
        return f"format {config.format} takes framing {', '.join(others)} or {last}, not {config.framing}"
    describes_itself = config.format in ("example", "json")
    if config.framing in _WITHOUT_SCHEMA and not describes_itself and not config.schema_paths:
        return f"framing {config.framing} needs `schema`, since its messages carry none"
    return None
