"""The options that every reader takes, checked once."""

import hashlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from numbers import Integral
from typing import Any, NamedTuple, Self

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.select import LABEL_PREFIX, WEIGHT, matching
from headrace.readers.encoding import Encode, Encoder, as_encoder, word_bytes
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
    """The `features`, `label`, `label_vocabulary`, `encode` and `weight` options. Threads can share it."""

    inputs: tuple[str, ...]
    label: Feature | None = None
    vocabulary: dict[bytes, int] | None = None
    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    """By input, in the inputs' order."""
    weight: Feature | None = None

    @classmethod
    def from_options(
        cls,
        available: FeatureSet,
        features: Globs | None,
        label: str | None,
        vocabulary: Vocabulary | None,
        encode: Encode | None = None,
        weight: str | None = None,
    ) -> Self:
        patterns = as_patterns(features)
        chosen = matching(available, ["*"] if patterns is None else patterns, "features")
        target = None if label is None else named_feature(available, label, "label")
        weights = None if weight is None else _weight(available, weight, target)
        if target:
            chosen -= _leaks(available, target, patterns or ())
            chosen = _without(available, chosen, [target, weights] if weights else [target])
        if not chosen:
            raise ConfigError("features: none is left to be an input")
        inputs = tuple(name for name in available.names if name in chosen)
        word_ids = None if vocabulary is None else _word_ids(vocabulary, target)
        selection = cls(inputs, target, word_ids, weight=weights)
        return (
            selection
            if encode is None
            else replace(selection, encoders=selection._encoders(available, encode))
        )

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, *(each.name for each in (self.label, self.weight) if each))

    def to_options(self) -> dict[str, Any]:
        """For a saved state. A vocabulary may be long, so a digest stands for it."""
        words = repr(sorted(self.vocabulary.items())).encode() if self.vocabulary else None
        return {
            "features": sorted(self.inputs),
            "label": self.label.name if self.label else None,
            "label_vocabulary": words and f"sha256:{hashlib.sha256(words).hexdigest()}",
            **self.encode_and_weight(),
        }

    def encode_and_weight(self) -> dict[str, Any]:
        """Empty if neither is used, so that states and keys stay those of releases without them."""
        options = {f"encode[{name!r}]": each.to_option() for name, each in self.encoders.items()}
        return options | ({"weight": self.weight.name} if self.weight else {})

    @property
    def label_mask(self) -> str | None:
        """Rows in which this is false have no label."""
        return self.label.row_mask if self.label else None

    def _encoders(self, available: FeatureSet, encode: Any) -> dict[str, Encoder]:
        if not isinstance(encode, Mapping):
            raise ConfigError(
                "encode: expected a dict from a feature's name to its vocabulary or its number of hash "
                f"buckets, not {reprlib.repr(encode)}"
            )
        for name in encode:
            feature = named_feature(available, name, "encode")
            if feature == self.label:
                remedy = (
                    "Number it with `label_vocabulary`" if feature.dtype == DType.BYTES else "Leave it out"
                )
                raise ConfigError(f"encode: {name!r} is the label, and only inputs are encoded. {remedy}")
            if feature == self.weight:
                raise ConfigError(
                    f"encode: {name!r} is the weight, and only inputs are encoded. Leave it out"
                )
            if name not in self.inputs:
                raise ConfigError(f"encode: {name!r} is not an input. Name it in `features`, or leave it out")
        names = (name for name in self.inputs if name in encode)
        return {name: as_encoder(encode[name], available[name], f"encode[{name!r}]") for name in names}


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


def named_feature(available: FeatureSet, name: Any, option: str) -> Feature:
    if not isinstance(name, str):
        raise ConfigError(f"{option}: expected the name of one feature, not {name!r}")
    if name not in available:
        raise ConfigError(f"{option}: there is no feature {name!r}{did_you_mean(name, available.names)}")
    return available[name]


def _weight(available: FeatureSet, name: str, label: Feature | None) -> Feature:
    feature = named_feature(available, name, "weight")
    if label is None:
        raise ConfigError("weight: it needs a `label`. Without one, take the weight from the features")
    if feature == label:
        raise ConfigError(f"weight: {name!r} is the label; name another feature")
    if feature.levels or feature.dtype == DType.BYTES:
        raise ConfigError(f"weight: {name!r} is {feature.type_text}, and a weight is one number for each row")
    return feature


def _leaks(available: FeatureSet, label: Feature, patterns: Iterable[str]) -> set[str]:
    """The features that would give away a join's label, less those that `features` asks for."""
    # A field that only happens to be named so has its source for its name.
    if not label.source.startswith(LABEL_PREFIX) or label.source == label.name:
        return set()
    stem = f"{LABEL_PREFIX}{label.source.removeprefix(LABEL_PREFIX).partition(':')[0]}:"
    leaks = {
        each.name for each in available if f"{each.source}:".startswith(stem) or each.source == WEIGHT.source
    }
    matches = ({each} if each in leaks else matching(available, [each], "features") for each in patterns)
    return leaks.difference(*(names for names in matches if names <= leaks))


def _without(available: FeatureSet, chosen: set[str], removed: list[Feature]) -> set[str]:
    """Remove the features and their masks, except for masks that also cover an input."""
    names = {each.name for each in removed}
    masks = {mask for each in removed for mask in available.masks_around(each)} - names
    others = chosen - masks - names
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
        key = word_bytes(word, "label_vocabulary")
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
