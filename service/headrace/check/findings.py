"""What a check reports."""

from typing import Literal, NamedTuple

from headrace.errors import ConfigError, HeadraceError
from headrace.features.batch import Batch


class Finding(NamedTuple):
    status: Literal["ok", "warning", "failed"]
    subject: str
    text: str
    is_config_mistake: bool = False


class TopicSample(NamedTuple):
    """A topic's features, and the rows that were sampled."""

    batch: Batch


def failure(subject: str, error: HeadraceError) -> Finding:
    return Finding("failed", subject, str(error), isinstance(error, ConfigError))
