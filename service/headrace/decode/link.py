"""Joins plans into one program, so that a single kernel call reads a batch of mixed schemas in order."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from headrace.decode.format import Bodies
from headrace.kernels.jit import Ints


class Linkable(Protocol):
    @property
    def code(self) -> Ints: ...

    @property
    def constants(self) -> bytes: ...


def link(bodies: Bodies, plans: Sequence[Linkable], code_columns: int) -> tuple[bytes, tuple[Ints, Ints]]:
    """Return the heap, and (the code, where each plan's code and constants start).

    Symbols and defaults are spans of the heap like any other bytes, so they follow the messages.
    """
    sizes = np.array([(0, len(bodies.data)), *((len(plan.code), len(plan.constants)) for plan in plans)])
    heap = b"".join([bodies.data, *(plan.constants for plan in plans if plan.constants)])
    nothing = np.empty((0, code_columns), np.int64)
    code = plans[0].code if len(plans) == 1 else np.concatenate([nothing, *(plan.code for plan in plans)])
    return heap, (code, np.cumsum(sizes, axis=0)[:-1])
