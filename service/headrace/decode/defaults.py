"""What older rows hold for a field that is missing from them."""

from typing import Any

from headrace.features.feature import DType, Feature

_ZEROS = {DType.BYTES: "", DType.BOOL: False, DType.FLOAT32: 0.0, DType.FLOAT64: 0.0}


def null_default(feature: Feature) -> Any:
    """A feature's value under a null or in an empty array, as `Feature.default` spells it."""
    return [] if feature.levels else _ZEROS.get(feature.dtype, 0)
