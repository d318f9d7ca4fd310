"""The keys under one join."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from headrace.config.topic import Name, RowSettings
from headrace.config.values import Seconds, SecondsOrZero, Section, as_list

_MAX_WAIT_SECONDS = 100 * 365 * 86_400  # So that a time plus a window cannot overflow.


def _as_pairs(key: Any) -> Any:
    if isinstance(key, dict):
        return key
    if not all(isinstance(name, str) for name in as_list(key)):
        raise ValueError("expected a feature's name, a list of names, or {name in rows: name in this one}")
    return {name: name for name in as_list(key)}


JoinKey = Annotated[dict[Name, Name], BeforeValidator(_as_pairs), Field(min_length=1)]
"""From each feature of the rows to the other dataset's."""


class LookupConfig(Section):
    key: JoinKey


class LabelConfig(Section):
    key: JoinKey
    within_seconds: Seconds = Field(alias="within", le=_MAX_WAIT_SECONDS)


class JoinConfig(RowSettings):
    rows: Name
    labels: dict[Name, LabelConfig] = {}  # noqa: RUF012 - pydantic copies defaults.
    lookups: dict[Name, LookupConfig] = {}  # noqa: RUF012
    lateness_seconds: SecondsOrZero = Field(60, alias="lateness", le=_MAX_WAIT_SECONDS)

    @property
    def others(self) -> dict[str, LabelConfig | LookupConfig]:
        return {**self.labels, **self.lookups}

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([self.rows, *self.others]))

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if not self.others:
            raise ValueError("a join needs `labels` or `lookups`")
        if both := sorted(self.labels.keys() & self.lookups.keys()):
            raise ValueError(f"{both[0]!r} is both a label and a lookup, whose features would share names")
        if self.rows in self.labels:
            raise ValueError(f"labels: {self.rows!r} holds the rows, and each would be its own label")
        if self.features.metadata or self.features.headers:
            raise ValueError(f"features: set `metadata` and `headers` on a topic, such as {self.rows}")
        if self.time:
            raise ValueError(f"time: a join has the time of its rows, so set it on {self.rows}")
        return self
