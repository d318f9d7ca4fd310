"""What a check reports."""

from typing import Any, Literal, NamedTuple

from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import Feature


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "failed"]
    subject: str
    text: str
    is_config_mistake: bool = False


class FeatureTable(NamedTuple):
    samples: list[tuple[Feature, list[Any]]]
    """Each feature with a few rows' values. None stands for a null."""


def failure(subject: str, error: HeadraceError) -> Finding:
    return Finding("failed", subject, str(error), isinstance(error, ConfigError))
