"""The options that every reader takes, checked once."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from numbers import Integral
from typing import Any, NamedTuple, Self

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.select import matching
from headrace.text import did_you_mean

Globs = str | Iterable[str]
Time = datetime | date | str
Vocabulary = Sequence[str | bytes] | Mapping[str, int] | Mapping[bytes, int]


class Worker(NamedTuple):
    """The `shard` option: which worker this is, and how many there are."""

    number: int = 0
    total: int = 1

    @classmethod
    def from_option(cls, shard: Any) -> Self:
        match shard:
            case None:
                return cls()
            case (Integral() as index, Integral() as count) if 0 <= int(index) < int(count):
                return cls(int(index), int(count))
        raise ConfigError(f"shard: expected (index, count) with 0 <= index < count, not {shard!r}")


@dataclass(frozen=True)
class Selection:
    """The `features`, `label` and `label_vocabulary` options."""

    inputs: tuple[str, ...]
    label: Feature | None = None
    vocabulary: dict[bytes, int] | None = None

    @classmethod
    def from_options(
        cls, available: FeatureSet, features: Globs | None, label: str | None, vocabulary: Vocabulary | None
    ) -> Self:
        patterns = as_patterns(features)
        chosen = matching(available, ["*"] if patterns is None else patterns, "features")
        if label is not None:
            if not isinstance(label, str):
                raise ConfigError(f"label: expected the name of one feature, not {label!r}")
            if label not in available:
                raise ConfigError(
                    f"label: there is no feature {label!r}{did_you_mean(label, available.names)}"
                )
            chosen = _without_label(available, chosen, label)
        if not chosen:
            raise ConfigError("features: none is left to be an input")
        target = None if label is None else available[label]
        inputs = tuple(name for name in available.names if name in chosen)
        return cls(inputs, target, None if vocabulary is None else _word_ids(vocabulary, target))

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, self.label.name) if self.label else self.inputs

    def to_options(self) -> dict[str, Any]:
        """For a saved state. A vocabulary may be long, so a digest stands for it."""
        words = repr(sorted(self.vocabulary.items())).encode() if self.vocabulary else None
        return {
            "features": sorted(self.inputs),
            "label": self.label.name if self.label else None,
            "label_vocabulary": words and f"sha256:{hashlib.sha256(words).hexdigest()}",
        }

    @property
    def label_mask(self) -> str | None:
        """Rows in which this is false have no label."""
        return self.label.row_mask if self.label else None


def as_patterns(features: Globs | None) -> list[str] | None:
    """The `features` option as a sorted list, which unlike an iterator can be used twice and saved."""
    if features is None:
        return None
    patterns = (
        list(features) if isinstance(features, Iterable) and not isinstance(features, str) else [features]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"features: expected a glob or a list of globs, not {features!r}")
    return sorted(patterns)


def positive(value: Any, option: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ConfigError(f"{option}: expected a whole number above 0, not {value!r}")
    return int(value)


def _without_label(available: FeatureSet, chosen: set[str], label: str) -> set[str]:
    """Remove the label and its masks, except for masks that also cover an input."""
    masks = available.masks_around(available[label])
    others = chosen - masks - {label}
    shared = {mask for name in others for mask in available.masks_around(available[name])}
    return others | (chosen & masks & shared)


def _word_ids(vocabulary: Vocabulary, label: Feature | None) -> dict[bytes, int]:
    if label is None or label.dtype != DType.BYTES:
        found = f"{label.name!r} is {label.type_text}" if label else "there is none"
        raise ConfigError(f"label_vocabulary needs a string label, and {found}")
    if isinstance(vocabulary, str | bytes | set | frozenset) or not len(vocabulary):
        raise ConfigError("label_vocabulary: expected a list of strings, or a dict from strings to integers")
    pairs = (
        vocabulary.items()
        if isinstance(vocabulary, Mapping)
        else zip(vocabulary, range(len(vocabulary)), strict=True)
    )
    numbers: dict[bytes, int] = {}
    for word, number in pairs:
        if not isinstance(word, str | bytes) or not isinstance(number, Integral):
            raise ConfigError(f"label_vocabulary: it maps strings to integers, not {word!r} to {number!r}")
        key = word.encode() if isinstance(word, str) else word
        if key in numbers:
            raise ConfigError(f"label_vocabulary: {word!r} is listed twice")
        numbers[key] = int(number)
    return numbers


def as_datetime(time: object, option: str, expected: str = "a time such as 2026-01-31T12:00:00Z") -> datetime:
    """A time with no zone is in UTC. A number is refused: it could be seconds, milliseconds or an offset."""
    try:
        parsed = datetime.fromisoformat(time.isoformat() if isinstance(time, date) else time)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ConfigError(f"{option}: expected {expected}, not {time!r}") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
