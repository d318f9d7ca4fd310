"""Runs a format's kernel over a batch of bodies, growing its arrays and collecting its faults."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from headrace.config import Limits
from headrace.decode.format import SKIP, Bodies, Rows
from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Layout
from headrace.features.naming import MAX_NESTING
from headrace.kernels import varint, wire
from headrace.kernels.columns import (
    CAPACITY,
    COUNT,
    ITEM_BYTES,
    LEVEL,
    PARENT,
    ROWS,
    SPLITS_SLOT,
    START,
    WIDTH,
    WORD,
)
from headrace.kernels.jit import Bytes, Ints, kernel
from headrace.kernels.memory import copy, load, store
from headrace.text import byte_size

_GROWTH = 2
_MARGIN = 1.125
_SPARE_ITEMS = 16
_MAX_ESTIMATED_BYTES = 2**28

BatchArrays = tuple[Bytes, Ints, Ints]
"""The arena, slots and levels of the batch that a kernel fills."""


class BatchBuilder:
    """A kernel that runs out of CAPACITY rolls its message back, and is called again after `grow`."""

    def __init__(self, layout: Layout, capacities: Ints) -> None:
        self._layout = layout
        self.arena, self.slots, self.levels = layout.allocate(capacities)
        self._grown_at_row = -1

    @property
    def arrays(self) -> BatchArrays:
        return self.arena, self.slots, self.levels

    def grow(self, level: int, needed_items: int) -> None:
        """Other levels grow along with it, or a schema of many arrays would start again once for each."""
        capacities = np.maximum(self.levels[:, CAPACITY], _GROWTH * self.levels[:, COUNT])
        if self._grown_at_row == self.levels[ROWS, COUNT]:
            # One message has outgrown two arrays. It was rolled back, so the counts say nothing of the rest.
            affordable = _MAX_ESTIMATED_BYTES // max(1, self.levels[1:, ITEM_BYTES].sum())
            capacities = np.maximum(capacities, min(_GROWTH * needed_items, affordable))
        self._grown_at_row = self.levels[ROWS, COUNT]
        capacities[ROWS] = self.levels[ROWS, CAPACITY]
        capacities[level] = max(needed_items, _GROWTH * self.levels[level, CAPACITY])
        arena, slots, levels = self._layout.allocate(capacities)
        levels[:, COUNT] = self.levels[:, COUNT]
        _copy_slots(arena, slots, self.arena, self.slots, levels)
        self.arena, self.slots, self.levels = arena, slots, levels

    def finish(self, heap: bytes) -> Batch:
        if len(self.levels) > 1:
            _sum_lengths(self.arena, self.slots, self.levels)
        return Batch(self._layout, self.arena, self.slots, self.levels, heap)


class SizeEstimator:
    """Expects each level to hold as many items per byte of input as it did last time."""

    def __init__(self, layout: Layout) -> None:
        self._items_per_byte = [0.0] * (len(layout.levels) - 1)

    def capacities(self, rows: int, input_bytes: int) -> Ints:
        items = (int(each * input_bytes * _MARGIN) + _SPARE_ITEMS for each in self._items_per_byte)
        return np.array([rows, *items])

    def learn(self, batch: Batch, input_bytes: int) -> None:
        # Capped, so that one message of a million empty items does not set the size of every later batch.
        counts = batch.levels[1:, COUNT].tolist()
        self._items_per_byte = [min(count / max(input_bytes, 1), 1) for count in counts]


@kernel
def _copy_slots(arena: Bytes, slots: Ints, old_arena: Bytes, old_slots: Ints, levels: Ints) -> None:
    for slot in range(len(slots)):
        size = levels[slots[slot, LEVEL], COUNT] * slots[slot, WIDTH]
        copy(arena, slots[slot, START], old_arena, old_slots[slot, START], size)


@kernel
def _sum_lengths(arena: Bytes, slots: Ints, levels: Ints) -> None:
    """Turn each array's lengths into row splits."""
    for level in range(1, len(levels)):
        start, total = slots[levels[level, SPLITS_SLOT], START], 0
        for item in range(levels[levels[level, PARENT], COUNT]):
            total += load(arena, start + item * WORD, np.int64)
            store(arena, start + item * WORD, np.int64(total))


class Linkable(Protocol):
    @property
    def code(self) -> Ints: ...

    @property
    def constants(self) -> bytes: ...


def link(bodies: Bodies, plans: Sequence[Linkable], code_columns: int) -> tuple[bytes, tuple[Ints, Ints]]:
    """Join the plans into one program, so that a single kernel call reads a mixed batch in order.

    Returns the heap, and (the code, where each plan's code and constants start).
    Symbols and defaults are spans of the heap like any other bytes, so they follow the messages.
    """
    heap = b"".join([bodies.data, *(plan.constants for plan in plans if plan.constants)])
    starts = [(0, len(bodies.data))]
    for plan in plans:
        starts.append((starts[-1][0] + len(plan.code), starts[-1][1] + len(plan.constants)))
    nothing = np.empty((0, code_columns), np.int64)
    code = plans[0].code if len(plans) == 1 else np.concatenate([nothing, *(plan.code for plan in plans)])
    return heap, (code, np.array(starts)[:-1])


_WIRE_FAULTS = {
    varint.CUT_SHORT: (Reason.TRUNCATED, "the bytes end inside {}"),
    varint.TOO_LONG: (Reason.MALFORMED, "{} has a number of more than 64 bits"),
    wire.BAD_TAG: (Reason.MALFORMED, "{} has a tag that is not valid Protobuf"),
    wire.GROUPS_TOO_DEEP: (Reason.OVER_LIMIT, f"{{}} has groups nested past the limit of {MAX_NESTING}"),
}


def wire_fault(status: int, field: str) -> Fault:
    """The status is the negative position that a read of Protobuf's wire format gave."""
    reason, detail = _WIRE_FAULTS[status]
    return Fault(reason, detail.format(field))


def too_large(limits: Limits) -> Fault:
    limit = byte_size(limits.decoded_size)
    return Fault(Reason.OVER_LIMIT, f"it decodes to more than limits.decoded_size, {limit}")


# Why a kernel returned. Each format numbers its own faults from FIRST_FAULT, or below zero.
FINISHED, BATCH_FULL, NEEDS_CAPACITY, FIRST_FAULT = range(4)
STATUS, WHERE = range(2)

Step = Callable[[BatchArrays, int, Ints], tuple[int, int, int, int]]
"""Decodes from the given body on, and returns (status, the body it stopped at, level, amount).

For NEEDS_CAPACITY, that body has been rolled back, and the level must hold `amount` items. A bad body is
rolled back too, and gets a STATUS and a WHERE, both the format's own, in its row of the array.
"""

Explain = Callable[[int, int, int], Fault]
"""Makes the Fault for a (status, index of the plan, where)."""


class KernelDriver:
    """Calls a kernel until it has read the bodies, and grows the batch whenever the kernel asks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._estimator = SizeEstimator(layout)

    def run(self, bodies: Bodies, heap: bytes, step: Step, explain: Explain) -> Rows:
        rows = int(np.count_nonzero(bodies.plans != SKIP))
        builder = BatchBuilder(self._layout, self._estimator.capacities(rows, len(bodies.data)))
        failures = np.zeros((len(bodies), 2), np.int64)
        status, body, level, amount = step(builder.arrays, 0, failures)
        while status == NEEDS_CAPACITY:
            builder.grow(level, amount)
            status, body, level, amount = step(builder.arrays, body, failures)
        batch = builder.finish(heap)
        self._estimator.learn(batch, len(bodies.data))
        return Rows(batch, _faults(failures, bodies.plans, explain), body)


def _faults(failures: Ints, plans: Ints, explain: Explain) -> dict[int, Fault]:
    """Bodies that fail alike share a Fault, since making one costs more than decoding them."""
    if not np.count_nonzero(failures):
        return {}
    bad = failures[:, STATUS].nonzero()[0]
    columns = failures[bad, STATUS].tolist(), plans[bad].tolist(), failures[bad, WHERE].tolist()
    return dict(zip(bad.tolist(), map(cache(explain), *columns), strict=True))
