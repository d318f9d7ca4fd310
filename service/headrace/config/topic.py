"""The keys under one topic."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, PositiveInt, field_validator, model_validator

from headrace.config.values import MIB, ConfigPath, Seconds, Section, Size, as_list
from headrace.text import did_you_mean

Format = Literal["avro", "protobuf", "json", "example"]
Framing = Literal["confluent", "apicurio", "single-object", "container", "none"]
MetadataName = Literal["partition", "offset", "timestamp", "key"]
Globs = Annotated[tuple[str, ...], BeforeValidator(as_list)]

_FRAMINGS: dict[Format, tuple[Framing, ...]] = {
    "avro": ("confluent", "apicurio", "single-object", "container", "none"),
    "protobuf": ("confluent", "none"),
    "json": ("confluent", "none"),
    "example": ("none",),
}


def _integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class Override(Section):
    shape: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] | None = None
    dtype: Literal["int64", "float32", "float64"] | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    fill: bool | int | float | str | None = None


class FeaturesConfig(Section):
    include: Globs = ()
    exclude: Globs = ()
    doubles: Literal["float32", "float64"] = "float32"
    metadata: Annotated[tuple[MetadataName, ...], BeforeValidator(as_list)] = ()
    overrides: dict[str, Override] = {}  # noqa: RUF012 - pydantic copies defaults.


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


class TopicConfig(Section):
    format: Format = "avro"
    framing: Framing = "confluent"
    schema_paths: Annotated[tuple[ConfigPath, ...], BeforeValidator(as_list)] = Field((), alias="schema")
    subject: str | None = None
    message_type: str | None = None
    apicurio: ApicurioConfig = ApicurioConfig()
    start: Literal["earliest", "latest"] | datetime = "earliest"
    on_error: Literal["dead-letter", "skip", "stop"] = "dead-letter"
    on_schema_error: Literal["stop", "dead-letter"] = "stop"
    on_data_loss: Literal["stop", "continue"] = "stop"
    features: FeaturesConfig = FeaturesConfig()
    splits: SplitsConfig | None = None
    folders: Literal["none", "day", "hour"] = "none"
    limits: Limits = Limits()
    chunks: ChunksConfig = ChunksConfig()

    @property
    def uses_registry(self) -> bool:
        return self.framing in ("confluent", "apicurio")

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
    def _check_framing(self) -> Self:
        if self.framing not in _FRAMINGS[self.format]:
            choices = " or ".join(_FRAMINGS[self.format])
            raise ValueError(f"format {self.format} takes framing {choices}, not {self.framing}")
        if self.framing in ("none", "single-object") and self.format != "example" and not self.schema_paths:
            raise ValueError(f"framing {self.framing} needs `schema`, since its messages carry none")
        return self
