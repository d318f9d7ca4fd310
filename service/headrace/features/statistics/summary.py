"""The statistics of some rows, as the commit log stores them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from headrace.features.statistics.distribution import Distribution


@dataclass(frozen=True)
class Statistics:
    rows: int = 0
    features: Mapping[str, Distribution] = field(default_factory=dict)
    """By name. For bytes, the numbers are their lengths."""
    arrays: Mapping[str, Distribution] = field(default_factory=dict)
    """The lengths of each array, once for all the features inside it."""

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """Parts may differ in their features. Each is described by the parts that have it."""
        parts = list(parts)
        return cls(
            sum(part.rows for part in parts),
            _merge_by_name(part.features for part in parts),
            _merge_by_name(part.arrays for part in parts),
        )

    def to_json(self) -> dict[str, Any]:
        """The file that holds it carries the format version."""
        return {
            "rows": self.rows,
            "features": {name: each.to_json() for name, each in self.features.items()},
            "arrays": {name: each.to_json() for name, each in self.arrays.items()},
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            stored["rows"],
            {name: Distribution.from_json(each) for name, each in stored["features"].items()},
            {name: Distribution.from_json(each) for name, each in stored["arrays"].items()},
        )


def _merge_by_name(tables: Iterable[Mapping[str, Distribution]]) -> dict[str, Distribution]:
    by_name = defaultdict(list)
    for table in tables:
        for name, distribution in table.items():
            by_name[name].append(distribution)
    return {name: Distribution.merge(parts) for name, parts in by_name.items()}
