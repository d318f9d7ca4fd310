"""The `baseline` in the output of `inspect --json`. Users keep these files: do not rename a field."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from headrace.errors import ConfigError

VERSION = 1
PERCENTILES = 100
SHOWN_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)

_REMEDY = "Save a baseline with `headrace inspect DATASET --json > baseline.json`"

_Count = Annotated[int, Meta(ge=1, lt=2**53)]
_Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | float


class Sampled(msgspec.Struct, frozen=True):
    size: _Count
    """How many independent values the sample is worth."""


class Share(Sampled, frozen=True):
    share: Annotated[float, Meta(ge=0, le=1)]


class Numbers(Sampled, frozen=True):
    percentiles: Annotated[list[_Number], Meta(min_length=PERCENTILES + 1, max_length=PERCENTILES + 1)]
    """From the least value to the greatest."""

    def __post_init__(self) -> None:
        if self.percentiles != sorted(self.percentiles):
            raise ValueError("the percentiles are out of order")

    def summary(self) -> dict[str, float]:
        return {f"p{each}": self.percentiles[each] for each in SHOWN_PERCENTILES}


class Categories(Sampled, frozen=True):
    total: _Count
    counts: dict[str, _Count]
    """The most frequent first. Rare values may be left out."""
    max_unlisted: Annotated[int, Meta(ge=0, lt=2**53)] = 0
    """The greatest count that is left out."""

    def __post_init__(self) -> None:
        if sum(self.counts.values()) + self.max_unlisted > self.total:
            raise ValueError("the counts add up to more than the total")


class ArrayProfile(msgspec.Struct, frozen=True):
    nulls: Share | None
    lengths: Numbers | None


class Profile(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A feature's distribution in a sample. A part is None if the sample has no value for it."""

    type: Literal["boolean", "bytes", "int64", "float32", "float64"]
    moving: str | None = None
    """What it is, if its values always move."""
    nulls: Share | None = None
    nans: Share | None = None
    infinities: Share | None = None
    numbers: Numbers | None = None
    categories: Categories | None = None
    byte_lengths: Numbers | None = None
    arrays: tuple[ArrayProfile, ...] = ()
    """Outermost first."""


class Baseline(msgspec.Struct, frozen=True):
    version: int
    sampled_rows: Annotated[int, Meta(ge=0)]
    unread_shards: Annotated[int, Meta(ge=0)]
    features: dict[str, Profile]


class SavedReport(msgspec.Struct, frozen=True):
    """What `drift` takes from the output of `inspect --json`."""

    topic: str
    last_time: datetime | None
    baseline: Baseline


class _Versioned(msgspec.Struct):
    version: int


class _AnyReport(_Versioned):
    """What every release writes, and the version of the rest."""

    dataset_id: str
    records: int
    baseline: _Versioned | UnsetType | None = UNSET


def read_baseline(path: Path) -> SavedReport:
    if not (content := _read(path)).strip():
        raise ConfigError(f"{path} is empty, as it is if `inspect` failed. {_REMEDY}")
    try:
        outline = msgspec.json.decode(content, type=_AnyReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not the output of `inspect --json`: {error}. {_REMEDY}") from None
    if outline.baseline is UNSET:
        raise ConfigError(
            f"{path} is from an earlier release, whose `inspect` took no sample. {_REMEDY}, "
            "from a dataset that holds the data to compare with"
        )
    if outline.baseline is None:
        raise _no_rows(path, outline)
    if outline.baseline.version != VERSION:
        raise ConfigError(
            f"{path} has a baseline of version {outline.baseline.version}, and this release reads version "
            f"{VERSION}. Use the release of Headrace that wrote it, or a later one"
        )
    try:
        report = msgspec.json.decode(content, type=SavedReport)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is damaged: {error}. {_REMEDY}") from None
    if not report.baseline.sampled_rows:
        raise _no_rows(path, outline)
    return report


def _no_rows(path: Path, outline: _AnyReport) -> ConfigError:
    cause = "its shards could not be read" if outline.records else "its dataset was empty"
    return ConfigError(f"{path} describes no rows, because {cause}. {_REMEDY}")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the baseline {path}: {error.strerror}. {_REMEDY}") from None
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path} is not text in UTF-8, as after `>` in Windows PowerShell. Save it as UTF-8"
        ) from None
