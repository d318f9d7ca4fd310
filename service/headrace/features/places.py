"""The one set of rules by which a place in a schema, of any format, names its features."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from headrace.errors import SchemaError
from headrace.features.feature import DType, Feature, FeatureSet, Level

MAX_FEATURES = 10_000
MAX_NESTING = 64

# Empty records give no features, so a schema that doubles at each level needs a limit of its own.
_MAX_PLACES = 10 * MAX_FEATURES
_TOP_LEVEL_NAME = "value"


@dataclass(frozen=True)
class Place:
    """Walk a schema from `Place()`, stepping into each type with the method of that name."""

    path: str = ""
    suffix: str = ""
    levels: tuple[Level, ...] = ()
    mask: str | None = None
    depth: int = 0

    @property
    def name(self) -> str:
        return self.path or _TOP_LEVEL_NAME

    @property
    def mask_name(self) -> str:
        return f"{self.name}{self.suffix}-present"

    @property
    def level_name(self) -> str:
        """The name of the array that stands here."""
        return self.name + self.suffix

    def field(self, name: str) -> Self:
        """A record's field. A map is `items()`, then the fields `key` and `value`."""
        return self._deeper(path=f"{self.path}.{name}" if self.path else name, suffix="")

    def items(self) -> Self:
        level = Level(self.level_name, self.level_name, self.mask)
        inside = self._deeper(path=self.name, suffix=f"{self.suffix}-item")
        return replace(inside, levels=(*self.levels, level), mask=None)

    def branch(self, name: str) -> Self:
        """One of several types in a union. Like anything nullable, it has a `mask_feature`."""
        return self._deeper(path=f"{self.name}.{name}", suffix="")

    def present(self) -> Self:
        """The value of something nullable, under this place's mask."""
        return replace(self, path=self.name, mask=self.mask_name)

    def mask_feature(self) -> Feature:
        return Feature(self.mask_name, self.mask_name, DType.BOOL, self.levels, self.mask, is_mask=True)

    def feature(self, dtype: DType) -> Feature:
        return Feature(self.name, self.name, dtype, self.levels, self.mask, self.mask == self.mask_name)

    def _deeper(self, path: str, suffix: str) -> Self:
        if self.depth >= MAX_NESTING:
            raise SchemaError(f"{path} is nested past the limit of {MAX_NESTING} levels")
        return replace(self, path=path, suffix=suffix, depth=self.depth + 1)


def collect_features(walk: Iterable[Feature | None]) -> FeatureSet:
    """Drain a lazy walk within the limits. The walk yields None at each record that it enters."""
    features: list[Feature] = []
    for visited, feature in enumerate(walk):
        if feature is not None:
            features.append(feature)
        if len(features) > MAX_FEATURES or visited > _MAX_PLACES:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")
    return FeatureSet(features)
