"""The kernel that reads a tape's rows into a Batch, by the tables of program.py.

To choose a union's branch, it reads the value as each candidate in a *trial*, which writes nothing.
Inside a trial, a union takes the first branch that fits and does not read it again. So a value is read
a few times for each union around it, and never a number of times that doubles with the depth.
"""

from typing import NamedTuple

import numpy as np

from headrace.decode.driver import BATCH_FULL, FINISHED, NEEDS_CAPACITY, STATUS, WHERE, BatchArrays
from headrace.decode.format import SKIP
from headrace.decode.json import program as ops
from headrace.decode.json import scanner
from headrace.decode.json.leaves import (
    NO_BRANCH,
    OK,
    TOO_LARGE,
    UNREADABLE,
    WRONG_KIND,
    is_among,
    read_number,
    read_plainly,
    read_span,
    unsigned,
)
from headrace.decode.json.program import (
    BLANK,
    CONSTANTS,
    DEFAULT,
    DEFAULT_BYTES,
    FILLS_BLANKS,
    FIRST,
    HAS_FEATURES,
    IS_READ,
    KEY_LENGTH,
    KEY_SLOT,
    KEY_START,
    KIND_BITS,
    LENGTH,
    LEVEL,
    MASK,
    NAMES_BRANCHES,
    NONE,
    NOTHING,
    OBJECT_CHOICE,
    OP,
    OTHER,
    SCALES,
    SLOT,
    TOP_PLACE,
    UNCHECKED,
    UNWRAPS,
    WRONG,
    Program,
)
from headrace.decode.json.scanner import END, FIRST_UNREADABLE, KIND, KINDS, SIZE, START, VALUE
from headrace.decode.json.tape import REPEATED, look_up, merge_repeated_keys, next_key, token_key
from headrace.features.naming import MAX_NESTING
from headrace.kernels import hash_table
from headrace.kernels.columns import (
    CAPACITY,
    COUNT,
    ITEM_BYTES,
    NO_SLOT,
    ROWS,
    add_items,
    cell,
    mark,
    put_integer,
    put_span,
    roll_back,
)
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import store

# A union tries these in order, until one finds a branch. The first two are only for an object whose one key
# is the name of a branch, which may be plain JSON or Avro's encoding.
(
    _EVERY_KEY,  # As plain JSON, with no key dropped.
    _ENCODED,  # As Avro's encoding, with every union's value wrapped.
    _STRICT,
    _QUOTED,  # A string may be a number or a time.
    _WRITING,  # No trial.
) = range(5)

# The stack has a frame for each open array, map, record and choice. Only a choice uses those from _PLACE on.
_STEP, _TOKEN, _ITEM, _NEXT, _STOP, _PLACE, _NAMED, _BEST, _MOST_KEPT, _IS_OUTERMOST = range(10)
STACK_SHAPE = (2 * MAX_NESTING + 2, _IS_OUTERMOST + 1)

# A note is of an unknown key with its RECORD step, or of a value with its DECIMAL_BYTES step.
NOTE_BODY, NOTE_STEP, NOTE_TOKEN, NOTE_ITEM, NOTE_COLUMNS = range(5)
NOTE_COUNT, BATCH_BYTES, _BODY, _BUDGET, TOTALS = range(5)


class Work(NamedTuple):
    """The tape, and the kernel's own memory."""

    text: Bytes
    tokens: Ints
    first_token: int
    """The first of a message. Those before it are the schema's."""
    found: Ints
    """For each field's place, its value in the current object."""
    kept: Ints
    """For each step, how many keys it took of the last object."""
    members: Ints
    stack: Ints
    notes: Ints
    totals: Ints


@helper
def _note(work: Work, step: int, token: int, item: int) -> None:
    if token >= work.first_token:
        notes, row = work.notes, work.totals[NOTE_COUNT]
        notes[row, NOTE_BODY], notes[row, NOTE_STEP] = work.totals[_BODY], step
        notes[row, NOTE_TOKEN], notes[row, NOTE_ITEM] = token, item
        work.totals[NOTE_COUNT] += 1


@helper
def _spend(work: Work, size_bytes: int) -> int:
    work.totals[_BUDGET] -= size_bytes
    return OK if work.totals[_BUDGET] >= 0 else TOO_LARGE


@helper
def _make_room(work: Work, levels: Ints, level: int, count: int) -> int:
    status = _spend(work, count * levels[level, ITEM_BYTES])
    return (
        NEEDS_CAPACITY if status == OK and levels[level, COUNT] + count > levels[level, CAPACITY] else status
    )


@helper
def _push(stack: Ints, depth: int, step: int, token: int, item: int, first: int, stop: int) -> int:
    stack[depth, _STEP], stack[depth, _TOKEN], stack[depth, _ITEM] = step, token, item
    stack[depth, _NEXT], stack[depth, _STOP] = first, stop
    return depth + 1


@helper
def _wrapped(tokens: Ints, token: int) -> int:
    """The value in an object of one key."""
    return int(token + 1 + tokens[token + 1, VALUE])


@helper
def _named_branch(program: Program, work: Work, place: int, token: int) -> int:
    """The step that an object's only key names, if it takes that key's kind of value."""
    tokens = work.tokens
    if tokens[token, KIND] != scanner.OBJECT or tokens[token, VALUE] != 1 or token < work.first_token:
        return NONE
    step = look_up(program.names, work.text, tokens, token + 1, ~place)
    return (
        step
        if step >= 0 and program.steps[step, KIND_BITS] >> tokens[_wrapped(tokens, token), KIND] & 1
        else NONE
    )


@helper
def _find_step(
    program: Program, work: Work, place: int, token: int, mode: int, unwraps: bool
) -> tuple[int, int, int]:
    """Return (the step, its token, the branch that the value names if a CHOOSE step has to weigh that)."""
    places, kind = program.places, work.tokens[token, KIND]
    step = places[place, min(kind, FIRST_UNREADABLE)]
    if mode == _WRITING:
        if not places[place, IS_READ]:
            return NOTHING, token, NONE
        if step == WRONG and kind != scanner.NULL and places[place, UNCHECKED] != NONE:
            return places[place, UNCHECKED], token, NONE
    elif kind == scanner.NULL:
        return NOTHING if step == NOTHING else WRONG, token, NONE
    if unwraps and mode in (_WRITING, _ENCODED) and places[place, NAMES_BRANCHES]:
        named = _named_branch(program, work, place, token)
        if named == NONE:
            return WRONG if mode == _ENCODED and token >= work.first_token else step, token, NONE
        if mode == _ENCODED or places[place, OBJECT_CHOICE] == NONE:
            return named, _wrapped(work.tokens, token), NONE
        return places[place, OBJECT_CHOICE], token, named
    return step, token, NONE


@helper
def _is_key_of(places: Ints, place: int, work: Work, key: int) -> bool:
    start = work.tokens[key, START]
    length = work.tokens[key, END] - start
    return length == places[place, KEY_LENGTH] and scanner.same_bytes(
        work.text, start, places[place, KEY_START], length
    )


@helper
def _find_fields(program: Program, work: Work, step: int, token: int, notes_unknown: bool) -> bool:
    """Fill `found` and `kept`, and return whether every key is a field. Of equal keys, the last counts."""
    tokens, first = work.tokens, program.steps[step, FIRST]
    stop = first + program.steps[step, LENGTH]
    for place in range(first, stop):
        work.found[place] = NONE
    key, expected, kept, knows_all = token + 1, first, 0, True
    while key < token + tokens[token, SIZE]:
        # Most producers write the keys in one order, which is often the schema's.
        is_expected = expected < stop and _is_key_of(program.places, unsigned(expected), work, unsigned(key))
        place = expected if is_expected else look_up(program.names, work.text, tokens, key, step)
        if place >= 0:
            kept += int(work.found[place] == NONE)
            work.found[place], expected = key + 1, place + 1
        else:
            knows_all = False
            if notes_unknown:
                _note(work, step, key, 0)
        key = next_key(tokens, key)
    work.kept[step] = kept
    return knows_all


@helper
def _field_value(program: Program, work: Work, place: int, mode: int, fills_blanks: bool) -> tuple[int, int]:
    """Return (status, token)."""
    places, token, status = program.places, work.found[place], OK
    if (
        fills_blanks
        and places[place, BLANK] != NONE
        and work.tokens[places[place, DEFAULT] if token == NONE else token, KIND] == scanner.NULL
    ):
        token = places[place, BLANK]
    elif token == NONE:
        token = places[place, DEFAULT]
        if mode == _WRITING and places[place, IS_READ]:
            status = _spend(work, places[place, DEFAULT_BYTES])
    if mode != _WRITING and places[place, CONSTANTS] != NONE and work.tokens[token, KIND] != scanner.NULL:
        status = OK if is_among(work.text, work.tokens, token, places[place, CONSTANTS]) else NO_BRANCH
    return status, token


@helper
def _read_plain_fields(
    program: Program, plan: Ints, work: Work, batch: BatchArrays, place: int, stop: int, item: int
) -> int:
    """A short loop for the usual fields. Return the first that is neither null nor for `read_plainly`."""
    tokens, scales = work.tokens, plan[SCALES:]
    while place < stop:
        found = work.found[unsigned(place)]
        token = unsigned(program.places[place, DEFAULT] if found == NONE else found)
        step = program.places[unsigned(place), unsigned(min(tokens[token, KIND], FIRST_UNREADABLE))]
        if step != NOTHING and (
            step < 0
            or found == NONE
            or not read_plainly(program.steps, step, tokens, token, batch, item, scales)
        ):
            break
        place += 1
    return place


@helper
def _next_entry(program: Program, work: Work, step: int, key: int, stop: int) -> int:
    """From this key on, the first that belongs to a MAP."""
    record = program.steps[step, OTHER]
    while key < stop and (
        work.tokens[key, VALUE] == REPEATED
        or (record != NONE and look_up(program.names, work.text, work.tokens, key, record) >= 0)
    ):
        key = next_key(work.tokens, key)
    return key


@helper
def _open_choice(stack: Ints, depth: int, place: int, named: int, mode: int) -> int:
    """Fill in the rest of the frame at the top, and return the mode of its first trials."""
    stack[depth, _PLACE], stack[depth, _NAMED], stack[depth, _IS_OUTERMOST] = place, named, mode == _WRITING
    # A plain reading that drops the branch's name would give false nulls.
    stack[depth, _BEST], stack[depth, _MOST_KEPT] = NONE, -1 if named == NONE else 0
    return mode if mode != _WRITING else _STRICT if named == NONE else _EVERY_KEY


@helper
def _next_trial(program: Program, work: Work, frame: int, fits: bool, mode: int) -> tuple[int, int, int]:
    """Go on with the outermost choice. Return (step, token, mode), with _WRITING once it is made.

    Of the branches that fit, it takes the first of those that keep most of the value's keys.
    """
    stack, tokens = work.stack, work.tokens
    token, named = stack[frame, _TOKEN], stack[frame, _NAMED]
    if fits and mode == _ENCODED:
        return named, _wrapped(tokens, token), _WRITING
    if fits:
        tried = program.candidates[stack[frame, _NEXT] - 1]
        keys = tokens[token, VALUE] if tokens[token, KIND] == scanner.OBJECT else 0
        kept = work.kept[tried] if program.steps[tried, OP] == ops.RECORD else keys
        if kept == keys:
            return tried, token, _WRITING
        if kept > stack[frame, _MOST_KEPT]:
            stack[frame, _BEST], stack[frame, _MOST_KEPT] = tried, kept
    if stack[frame, _NEXT] == stack[frame, _STOP]:
        mode += 1
        if stack[frame, _BEST] != NONE:
            return stack[frame, _BEST], token, _WRITING
        if mode in (_ENCODED, _WRITING):
            return named, token if named == NONE else _wrapped(tokens, token), mode
        stack[frame, _NEXT] = program.steps[stack[frame, _STEP], FIRST]
    stack[frame, _NEXT] += 1
    return program.candidates[stack[frame, _NEXT] - 1], token, mode


@helper
def _open_items(
    steps: Ints, work: Work, batch: BatchArrays, step: int, token: int, item: int, level: int
) -> tuple[int, int]:
    """Return (status, the first item of an ARRAY or a MAP). For NEEDS_CAPACITY, that is how many it needs."""
    arena, slots, levels = batch
    count = work.tokens[token, VALUE] - (0 if steps[step, OTHER] == NONE else work.kept[steps[step, OTHER]])
    if level == NO_SLOT:
        return OK, 0
    status = _make_room(work, levels, level, count)
    if status != OK:
        return status, levels[level, COUNT] + count
    return OK, add_items(arena, slots, levels, level, item, count)


@helper
def _read_row(
    program: Program, plan: Ints, work: Work, batch: BatchArrays, token: int, item: int
) -> tuple[int, int, int]:
    """Return (status, where, 0), or (NEEDS_CAPACITY, level, items).

    Where is a step. For WRONG_KIND it is a place and a kind, and for NO_BRANCH a place.
    Each turn reads one value or opens it, and then finds the next value from the frame at the top.
    """
    steps, text, tokens, stack = program.steps, work.text, work.tokens, work.stack
    arena, slots, _ = batch
    place, step, depth, mode = TOP_PLACE, NONE, 0, _WRITING
    while True:
        status, named = OK, NONE
        if step == NONE:
            step, token, named = _find_step(program, work, place, token, mode, plan[UNWRAPS] != 0)
        is_writing = mode == _WRITING
        if step >= 0 and is_writing and steps[step, MASK] != NO_SLOT:
            store(arena, cell(slots, steps[step, MASK], item), np.uint8(True))
        if step < 0:
            status = WRONG_KIND if step == WRONG else OK
        elif steps[step, HAS_FEATURES] or not is_writing:
            op, slot = steps[step, OP], steps[step, SLOT] if is_writing else NO_SLOT
            if op == ops.BOOLEAN:
                if slot != NO_SLOT:
                    put_integer(arena, slots, slot, item, tokens[token, VALUE])
            elif op <= ops.DOUBLE:
                if mode == _STRICT and tokens[token, KIND] == scanner.STRING:
                    status = WRONG_KIND
                else:
                    status = read_number(
                        steps, step, text, tokens, token, batch, slot, item, plan[SCALES + slot]
                    )
            elif op <= ops.VERBATIM:
                status = read_span(program, step, text, tokens, token, batch, slot, item)
                if op == ops.DECIMAL_BYTES and is_writing:
                    _note(work, step, token, item)
            elif op <= ops.MAP:
                if op == ops.MAP:
                    merge_repeated_keys(work.members, text, tokens, token)
                status, first = _open_items(steps, work, batch, step, token, item, slot)
                if status == NEEDS_CAPACITY:
                    return status, steps[step, LEVEL], first
                depth = _push(stack, depth, step, token, first, token + 1, token + tokens[token, SIZE])
            else:
                first = steps[step, FIRST]
                depth = _push(stack, depth, step, token, item, first, first + steps[step, LENGTH])
                if op == ops.CHOOSE:
                    status, mode = NO_BRANCH, _open_choice(stack, depth - 1, place, named, mode)
                else:
                    takes_all = steps[step, OTHER] != NONE
                    knows_all = _find_fields(program, work, step, token, is_writing and not takes_all)
                    status = NO_BRANCH if mode == _EVERY_KEY and not knows_all else OK

        while True:
            if status != OK and mode == _WRITING:
                is_by_place = status in (WRONG_KIND, NO_BRANCH)
                return status, place * KINDS + tokens[token, KIND] if is_by_place else step, 0
            if depth == 0:
                return OK, 0, 0
            top = depth - 1
            step, item, at = stack[top, _STEP], stack[top, _ITEM], stack[top, _NEXT]
            op = steps[step, OP]
            if op == ops.RECORD and mode == _WRITING:
                at = _read_plain_fields(program, plan, work, batch, at, stack[top, _STOP], item)
            has_more = status == OK and at < stack[top, _STOP]
            if op == ops.RECORD and has_more:
                status, token = _field_value(program, work, at, mode, plan[FILLS_BLANKS] != 0)
                place, step, stack[top, _NEXT] = at, NONE, at + 1
            elif op == ops.ARRAY and has_more:
                stack[top, _NEXT], stack[top, _ITEM] = at + tokens[at, SIZE], item + 1
                place, step, token = steps[step, FIRST], NONE, at
            elif op == ops.MAP and has_more:
                key = _next_entry(program, work, step, at, stack[top, _STOP])
                if key == stack[top, _STOP]:
                    depth = top
                    continue
                slot = steps[step, KEY_SLOT]
                if mode == _WRITING and slot != NO_SLOT:
                    if tokens[key, KIND] != scanner.STRING:
                        return UNREADABLE + tokens[key, KIND], step, 0
                    put_span(
                        arena, slots, slot, item, tokens[key, START], tokens[key, END] - tokens[key, START]
                    )
                stack[top, _NEXT], stack[top, _ITEM] = next_key(tokens, key), item + 1
                place, step, token = steps[step, FIRST], NONE, key + tokens[key, VALUE]
            elif op == ops.CHOOSE and stack[top, _IS_OUTERMOST]:
                step, token, mode = _next_trial(program, work, top, status == OK, mode)
                place, status = stack[top, _PLACE], NO_BRANCH if step == NONE else OK
                depth -= int(mode == _WRITING)
            elif op == ops.CHOOSE and status != OK and at < stack[top, _STOP]:
                status, step, token, stack[top, _NEXT] = (
                    OK,
                    program.candidates[at],
                    stack[top, _TOKEN],
                    at + 1,
                )
            elif op == ops.RECORD and mode == _WRITING and steps[step, OTHER] != NONE:
                step, token, depth = steps[step, OTHER], stack[top, _TOKEN], top
            else:
                depth = top
                continue
            if status == OK:
                break


@kernel
def read_rows(
    program: Program,
    plans: Ints,
    bodies: tuple[Ints, Ints, Ints, Ints],
    work: Work,
    batch: BatchArrays,
    first_body: int,
    failures: Ints,
    limit_bytes: int,
) -> tuple[int, int, int, int]:
    """A driver's Step."""
    body_plans, sizes, row_splits, roots = bodies
    arena, slots, levels = batch
    totals = work.totals
    for body in range(first_body, len(body_plans)):
        if totals[BATCH_BYTES] >= limit_bytes:
            return BATCH_FULL, body, 0, 0
        if body_plans[body] == SKIP:
            continue
        root, row, notes = row_splits[body], levels[ROWS, COUNT], totals[NOTE_COUNT]
        rows = row_splits[body + 1] - root
        totals[_BODY], totals[_BUDGET] = body, limit_bytes - sizes[body]  # Its strings take no more.
        status, where, amount = _make_room(work, levels, ROWS, rows), ROWS, row + rows
        mark(levels)
        levels[ROWS, COUNT] += rows if status == OK else 0
        while status == OK and row < levels[ROWS, COUNT]:
            status, where, amount = _read_row(program, plans[body_plans[body]], work, batch, roots[root], row)
            root, row = root + 1, row + 1
        if status == OK:
            totals[BATCH_BYTES] += limit_bytes - totals[_BUDGET]
            continue
        roll_back(arena, slots, levels)
        totals[NOTE_COUNT] = notes
        if status == NEEDS_CAPACITY:
            return status, body, where, amount
        failures[body, STATUS], failures[body, WHERE] = status, where
    return FINISHED, len(body_plans), 0, 0


@kernel
def find_firsts(table: Ints, text: Bytes, tokens: Ints, notes: Ints, firsts: Ints) -> None:
    """For each note of an unknown key, the first note of the same key in the same record."""
    hash_table.empty(table)
    for note in range(len(notes)):
        key = token_key(tokens, notes[note, NOTE_TOKEN], notes[note, NOTE_STEP])
        firsts[note] = hash_table.get(table, text, key) - 1
        if firsts[note] < 0:
            hash_table.put(table, text, key, note + 1)
            firsts[note] = note
