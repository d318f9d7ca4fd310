"""Parses JSON bodies and gathers them into a Batch."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from headrace.config import Limits
from headrace.decode.dropped import DroppedKeys
from headrace.decode.faults import too_large
from headrace.decode.format import SKIP, Bodies, Rows, SchemaSource
from headrace.decode.json.columns import gatherer
from headrace.decode.json.documents import Documents
from headrace.decode.json.gathering import Gathering, Items, OutOfRoom
from headrace.decode.json.parsing import parse_bodies
from headrace.decode.json.resolution import dropped_fields
from headrace.decode.json.shapes import Shape
from headrace.features.batch import Batch
from headrace.features.layout import Layout
from headrace.features.places import Place
from headrace.kernels.columns import ITEM_BYTES, ROWS
from headrace.kernels.jit import Ints

# Parsed JSON takes many times the memory of its text, so only this much is parsed at a time.
_TEXT_BYTES_AT_ONCE = 4 * 2**20


class JsonDecoder:
    def __init__(self, reader: Shape, layout: Layout, limits: Limits) -> None:
        self._reader, self._layout, self._limits = reader, layout, limits
        self._gather = gatherer(reader, Place(), layout)

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        if writer is None:
            return DroppedKeys()
        written = Documents.from_source(writer).shape()
        return DroppedKeys(dropped_fields(written, self._reader, Place(), self._layout))

    def decode(self, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        sizes = np.cumsum(np.where(bodies.plans == SKIP, 0, bodies.ends - bodies.starts))
        most_bytes = min(_TEXT_BYTES_AT_ONCE, self._limits.decoded_size)
        count = min(len(bodies), max(1, int(np.searchsorted(sizes, most_bytes, side="right"))))
        while True:
            try:
                return self._decode_first(count, bodies, plans)
            except OutOfRoom:
                if count == 1:
                    return Rows(Batch.blank(self._layout), {0: too_large(self._limits)}, 1)
                count //= 2

    def _decode_first(self, count: int, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        wanted = np.flatnonzero(bodies.plans[:count] != SKIP)
        indexes, documents, faults = parse_bodies(bodies, wanted, self._limits)
        while (gathering := self._columns(documents, bodies, indexes)).faults:
            faults |= {int(indexes[row]): fault for row, fault in gathering.faults.items()}
            good = np.isin(np.arange(len(indexes)), list(gathering.faults), invert=True)
            indexes, documents = indexes[good], list(compress(documents, good))
        for name, row in gathering.extra_keys.items():
            plans[bodies.plans[indexes[row]]].add(name)
        return Rows(Batch.from_columns(self._layout, len(documents), gathering.columns), faults, count)

    def _columns(self, documents: list[Any], bodies: Bodies, indexes: Ints) -> Gathering:
        gathering = Gathering(self._limits.decoded_size)
        gathering.spend(int((bodies.ends - bodies.starts)[indexes].sum()))  # Their strings take no more.
        gathering.spend(len(documents) * int(self._layout.levels[ROWS, ITEM_BYTES]))
        self._gather(Items.top_level(documents), gathering)
        return gathering
