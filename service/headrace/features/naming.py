"""The rules, shared by all formats, that name a feature after its path in the schema."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from headrace.errors import SchemaError
from headrace.features.feature import DType, Feature, FeatureSet, Level, LogicalType

MAX_FEATURES = 10_000
MAX_NESTING = 64

# Empty records give no features, so a schema that doubles at each level needs a limit of its own.
_MAX_STEPS = 10 * MAX_FEATURES
_TOP_LEVEL_NAME = "value"


@dataclass(frozen=True)
class FieldPath:
    """Walk a schema from `FieldPath()`, stepping into each type with the method of that name."""

    dotted: str = ""
    """The names from the top down, joined by dots. It is empty at the top level."""
    suffix: str = ""
    """`-item` for each array since the last name."""
    levels: tuple[Level, ...] = ()
    mask: str | None = None
    depth: int = 0

    @property
    def name(self) -> str:
        return self.dotted or _TOP_LEVEL_NAME

    @property
    def mask_name(self) -> str:
        return f"{self.name}{self.suffix}-present"

    @property
    def level_name(self) -> str:
        """The name of the array at this path."""
        return self.name + self.suffix

    def qualify(self, name: str) -> str:
        """The dotted name of a field of the record at this path."""
        return f"{self.dotted}.{name}" if self.dotted else name

    def field(self, name: str) -> Self:
        """A record's field. A map is `items()`, then the fields `key` and `value`."""
        return self._deeper(dotted=self.qualify(name), suffix="")

    def items(self) -> Self:
        level = Level(self.level_name, self.level_name, self.mask)
        inside = self._deeper(dotted=self.name, suffix=f"{self.suffix}-item")
        return replace(inside, levels=(*self.levels, level), mask=None)

    def branch(self, name: str) -> Self:
        """One of several types in a union. Like anything nullable, it has a `mask_feature`."""
        return self._deeper(dotted=f"{self.name}.{name}", suffix="")

    def present(self) -> Self:
        """The value of something nullable, under this path's mask."""
        return replace(self, dotted=self.name, mask=self.mask_name)

    def mask_feature(self) -> Feature:
        return Feature(self.mask_name, self.mask_name, DType.BOOL, self.levels, self.mask, is_mask=True)

    def feature(self, dtype: DType, logical_type: LogicalType | None = None) -> Feature:
        nullable = self.mask == self.mask_name
        return Feature(
            self.name, self.name, dtype, self.levels, self.mask, nullable, logical_type=logical_type
        )

    def _deeper(self, dotted: str, suffix: str) -> Self:
        if self.depth >= MAX_NESTING:
            raise SchemaError(f"{dotted} is nested past the limit of {MAX_NESTING} levels")
        return replace(self, dotted=dotted, suffix=suffix, depth=self.depth + 1)


def collect_features(walk: Iterable[Feature | None]) -> FeatureSet:
    """Collect a walk's features within the limits. A walk yields None for a step that gives no feature."""
    features: list[Feature] = []
    for visited, feature in enumerate(walk):
        if feature is not None:
            features.append(feature)
        if len(features) > MAX_FEATURES or visited > _MAX_STEPS:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")
    return FeatureSet(features)
