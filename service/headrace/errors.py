"""The errors that Headrace raises on purpose. An error's type says what happens next."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Literal

ServiceName = Literal["broker", "registry", "store"]

_TENSORFLOW = "TensorFlow", "tensorflow"
_FRAMEWORKS = {"tensorflow": _TENSORFLOW, "keras": _TENSORFLOW, "torch": ("PyTorch", "torch")}
"""For each module, the framework's name and the extra that installs it."""


class HeadraceError(Exception):
    """The base of every error raised on purpose."""


class ConfigError(HeadraceError, ValueError):
    """A mistake in a config, an argument or a flag. Commands exit with 2."""


class SchemaError(HeadraceError):
    """A schema that is invalid, or past a limit."""


class IncompatibleSchema(SchemaError):
    """A valid writer schema that the reader schema cannot read."""


class OtherType(IncompatibleSchema):
    """A writer schema for another kind of record than the dataset holds."""


class DamagedFile(HeadraceError):
    """A stored file that is cut short, or fails its checksum."""


class NoDataset(ConfigError):
    """A place that holds no dataset."""


class ShardRemoved(HeadraceError):
    """A shard that the log names, and that is no longer there."""


class Conflict(HeadraceError):
    """What is buffered for a partition can no longer be committed. Drop it, and recover."""


class Outage(HeadraceError):
    """A service that is not answering just now. Never a bad message: pause, then try again."""

    def __init__(self, service: ServiceName, cause: str) -> None:
        super().__init__(service, cause)
        self.service, self.cause = service, cause

    def __str__(self) -> str:
        return f"the {self.service} is unavailable: {self.cause}"


class AccessDenied(Outage):
    """Refused credentials. Fatal at start-up; later, an outage like any other."""

    def __str__(self) -> str:
        return f"the {self.service} refused access: {self.cause}"


class SchemaPending(Outage):
    """The registry answers, but lacks a schema that it may be about to have. Ask again soon."""

    def __init__(self, cause: str) -> None:
        super().__init__("registry", cause)
        self.args = (cause,)

    def __str__(self) -> str:
        return self.cause


class Reason(StrEnum):
    """Why a message is bad. The set is closed, because metrics use it as a label."""

    TRUNCATED = "truncated"
    TRAILING_BYTES = "trailing-bytes"
    BAD_INDEX = "bad-index"
    MALFORMED = "malformed"
    WRONG_FRAMING = "wrong-framing"
    UNKNOWN_SCHEMA = "unknown-schema"
    INCOMPATIBLE_SCHEMA = "incompatible-schema"
    WRONG_TYPE = "wrong-type"
    WRONG_SHAPE = "wrong-shape"
    OVER_LIMIT = "over-limit"
    INCOMPLETE_CHUNKS = "incomplete-chunks"
    OTHER_TYPE = "other-type"
    FAILED_EXPRESSION = "failed-expression"


class Fault(HeadraceError):
    """What is wrong with one message. The detail names fields and limits, never the message's contents."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class BadMessage(HeadraceError):
    """A fault that stops the reader, with the place of its message."""

    def __init__(self, topic: str, partition: int, offset: int, fault: Fault, remedy: str) -> None:
        super().__init__(topic, partition, offset, fault, remedy)
        self.topic, self.partition, self.offset = topic, partition, offset
        self.fault, self.remedy = fault, remedy

    def __str__(self) -> str:
        return f"{self.topic}[{self.partition}] offset {self.offset}: {self.fault}. {self.remedy}"


@contextmanager
def needing_framework(feature: str) -> Iterator[None]:
    """Turn the import of a framework that is not installed into an ImportError with a remedy."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _FRAMEWORKS:
            raise
        framework, extra = _FRAMEWORKS[error.name]
        raise ImportError(f"{feature} needs {framework}: install Headrace's `{extra}` extra") from None
