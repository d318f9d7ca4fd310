"""A feature's values as plain Python, and the start of one as text."""

import math
from itertools import pairwise
from typing import Any

import msgspec

from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature
from headrace.text import byte_size

_PREVIEW_CHARACTERS = 40


class Binary(msgspec.Struct):
    """Bytes that are not UTF-8."""

    content: bytes = msgspec.field(name="base64")


def plain_values(batch: Batch, feature: Feature) -> list[Any]:
    """One value for each row, with arrays as lists, and None for a null that has no `fill`."""

    def masked(values: list[Any], mask: str | None) -> list[Any]:
        if mask is None or feature.fill is not None:
            return values
        present = batch.cells(mask).tolist()
        return [value if kept else None for value, kept in zip(values, present, strict=True)]

    values, row_splits = batch[feature.name]
    if feature.dtype == DType.FLOAT32:  # Its own shortest spelling: as a double, 0.1 is 0.10000000149.
        values = values.astype(str).astype(float)
    nested = masked(list(map(_plain, values.tolist())), feature.mask)
    for level, splits in reversed(list(zip(feature.levels, row_splits, strict=True))):
        nested = masked([nested[start:end] for start, end in pairwise(splits.tolist())], level.mask)
    return nested


def _plain(value: bytes | float) -> Binary | str | float:
    if not isinstance(value, bytes):
        return value if math.isfinite(value) else str(value)  # JSON has no such numbers.
    try:
        return value.decode()
    except UnicodeDecodeError:
        return Binary(value)


def preview(value: Any) -> str:
    """A value may be megabytes long."""
    match value:
        case list():
            text = ""
            for item in value:
                if len(text) > _PREVIEW_CHARACTERS:
                    return f"[{text}, ...]"
                text += (", " if text else "") + preview(item)
            return f"[{text}]"
        case Binary():
            return f"<{byte_size(len(value.content))}>"
        case str():
            return value[:_PREVIEW_CHARACTERS] + "..." * (len(value) > _PREVIEW_CHARACTERS) or '""'
        case None:
            return "null"
    return str(value).lower()
