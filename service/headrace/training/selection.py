"""The options that both datasets take, checked once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

from headrace.errors import ConfigError
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.features.select import matching
from headrace.text import did_you_mean

Globs = str | Iterable[str]
Vocabulary = Sequence[str | bytes] | Mapping[str, int] | Mapping[bytes, int]


class Worker(NamedTuple):
    """The `shard` option."""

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
    inputs: tuple[str, ...]
    label: Feature | None = None
    vocabulary: dict[bytes, int] | None = None

    @classmethod
    def from_options(
        cls, available: FeatureSet, features: Globs | None, label: str | None, vocabulary: Vocabulary | None
    ) -> Self:
        patterns = ["*"] if features is None else [features] if isinstance(features, str) else features
        chosen = matching(available, patterns, "features")
        if label is not None:
            if label not in available:
                raise ConfigError(
                    f"label: there is no feature {label!r}{did_you_mean(label, available.names)}"
                )
            chosen = _without_label(available, chosen, label)
        if not chosen:
            raise ConfigError("features: none is left to be an input")
        target = None if label is None else available[label]
        inputs = tuple(name for name in available.names if name in chosen)
        return cls(inputs, target, None if vocabulary is None else _numbered(vocabulary, target))

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, self.label.name) if self.label else self.inputs

    @property
    def label_mask(self) -> str | None:
        """Rows in which this is false have no label."""
        return row_mask(self.label) if self.label else None


def row_mask(feature: Feature) -> str | None:
    """The mask that says whether a row has the feature at all."""
    return feature.levels[0].mask if feature.levels else feature.mask


def positive(value: Any, option: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ConfigError(f"{option}: expected a whole number above 0, not {value!r}")
    return int(value)


def _without_label(available: FeatureSet, chosen: set[str], label: str) -> set[str]:
    """The label's masks go with it, but for those that also cover an input."""
    masks = available.masks_around(available[label])
    others = chosen - masks - {label}
    shared = {mask for name in others for mask in available.masks_around(available[name])}
    return others | (chosen & masks & shared)


def _numbered(vocabulary: Vocabulary, label: Feature | None) -> dict[bytes, int]:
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
