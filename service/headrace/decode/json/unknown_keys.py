"""Reports the keys that a reader lacks. Python sees each such key once in a batch, however often it comes."""

from collections.abc import Callable, Sequence

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from headrace.decode.format import MAX_KEY_CHARS, Bodies, DroppedKeys
from headrace.decode.json import scanner
from headrace.decode.json.kernel import NOTE_BODY, NOTE_STEP, NOTE_TOKEN, find_firsts
from headrace.decode.json.tape import Tape, table_for
from headrace.decode.types import Node
from headrace.errors import Fault
from headrace.kernels.jit import Ints

UnknownKeysHandler = Callable[[bytes], Fault | None]

_MOST_IGNORED = 100_000
_MAX_KEY_BYTES = 4 * MAX_KEY_CHARS


class UnknownKeys:
    def __init__(self, handler: UnknownKeysHandler | None) -> None:
        self._handler = handler
        self._ignored: LRUCache[int, bool] = LRUCache(_MOST_IGNORED)
        """Hashes of a record and a key, since a key may be of any length."""

    def refused(self, tape: Tape, notes: Ints, bodies: Bodies) -> dict[int, Fault]:
        """Ask the handler about each body that has a value for a key which is not yet ignored."""
        if self._handler is None:
            return {}
        notes = notes[_hold_values(tape, notes[:, NOTE_TOKEN] + 1)] if len(notes) else notes
        firsts = _firsts(tape, notes)
        distinct = np.flatnonzero(firsts == np.arange(len(notes)))
        keys = {
            first: hash((step, tape.string(token)))
            for first, (step, token) in zip(
                distinct.tolist(), notes[distinct][:, [NOTE_STEP, NOTE_TOKEN]].tolist(), strict=True
            )
        }
        is_new = np.zeros(len(notes), np.bool_)
        is_new[distinct] = [not self._ignored.get(key) for key in keys.values()]
        chosen = is_new[firsts]
        by_body: dict[int, set[int]] = {}
        for body, first in zip(notes[chosen, NOTE_BODY].tolist(), firsts[chosen].tolist(), strict=True):
            by_body.setdefault(body, set()).add(keys[first])
        faults = {}
        for body, new in by_body.items():
            if not all(map(self._ignored.get, new)):
                if fault := self._handler(bodies.data[bodies.starts[body] : bodies.ends[body]]):
                    faults[body] = fault
                else:
                    self._ignored.update(dict.fromkeys(new, True))
        return faults


def report_dropped(
    tape: Tape, notes: Ints, body_plans: Ints, plans: Sequence[DroppedKeys], records: Sequence[Node]
) -> None:
    """Add each key's name to its body's plan. `records` are by step."""
    note_plans = body_plans[notes[:, NOTE_BODY]]
    for index, plan in enumerate(plans):
        own = notes[:0] if plan.is_full else notes[note_plans == index]
        for note in own[_firsts(tape, own) == np.arange(len(own))]:
            if plan.is_full:
                break
            key = tape.string(note[NOTE_TOKEN])[:_MAX_KEY_BYTES].decode(errors="replace")
            plan.add(records[note[NOTE_STEP]].path.qualify(key))


def _hold_values(tape: Tape, tokens: Ints) -> NDArray[np.bool_]:
    """Whether each has more in it than nulls and empty arrays and objects, which show no type."""
    kinds = tape.tokens[:, scanner.KIND]
    is_scalar = (kinds != scanner.NULL) & (kinds != scanner.ARRAY) & (kinds != scanner.OBJECT)
    keys = np.where(kinds == scanner.OBJECT, tape.tokens[:, scanner.VALUE], 0)  # They are strings too.
    before = np.concatenate([[0], np.cumsum(is_scalar - keys)])
    holds: NDArray[np.bool_] = before[tokens + tape.tokens[tokens, scanner.SIZE]] > before[tokens]
    return holds


def _firsts(tape: Tape, notes: Ints) -> Ints:
    firsts = np.empty(len(notes), np.int64)
    find_firsts(table_for(len(notes)), tape.text, tape.tokens, notes, firsts)
    return firsts
