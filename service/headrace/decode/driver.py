"""Runs a format's kernel over a batch of bodies, giving it room and collecting its faults."""

from collections.abc import Callable

from headrace.decode.format import SKIP, Bodies, Rows
from headrace.errors import Fault
from headrace.features.builder import BatchBuilder, SizeGuess
from headrace.features.layout import Layout

# Why a kernel returned. Each format numbers its own faults from FIRST_FAULT.
FINISHED, BATCH_FULL, NEEDS_ROOM, FIRST_FAULT = range(4)

Step = Callable[[BatchBuilder, int], tuple[int, int, int, int]]
"""Decodes from the given body on, and returns (status, the body it stopped at, where, amount).

The body that it stopped at has been rolled back. For NEEDS_ROOM, `where` is a level and `amount` the items
that it must hold. For a fault, both are the format's own.
"""

Explain = Callable[[int, int, int], Fault]
"""Words the fault with this (status, body, where)."""


class KernelDriver:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._guess = SizeGuess(layout)

    def run(self, bodies: Bodies, heap: bytes, step: Step, explain: Explain) -> Rows:
        rows = int((bodies.plans != SKIP).sum())
        builder = BatchBuilder(self._layout, self._guess.capacities(rows, len(bodies.data)))
        faults: dict[int, Fault] = {}
        body = 0
        while True:
            status, body, where, amount = step(builder, body)
            if status in (FINISHED, BATCH_FULL):
                break
            if status == NEEDS_ROOM:
                builder.grow(where, amount)
            else:
                faults[body] = explain(status, body, where)
                body += 1
        batch = builder.finish(heap)
        self._guess.learn(batch, len(bodies.data))
        return Rows(batch, faults, body)
