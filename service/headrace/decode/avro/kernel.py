"""The instruction set of a plan, and the kernel that runs it over a batch of Avro bodies."""

import numpy as np

from headrace.decode.avro.scalars import (
    FORM_BOOLEAN,
    FORM_BYTES,
    FORM_DOUBLE,
    FORM_FLOAT,
    FORM_INT,
    FORM_LONG,
    NOT_SCALAR,
    OPTIONAL_STEP,
    describe_null,
    describe_scalar,
    read_scalars,
)
from headrace.decode.driver import (
    BATCH_FULL,
    FINISHED,
    FIRST_FAULT,
    NEEDS_CAPACITY,
    STATUS,
    WHERE,
    BatchArrays,
)
from headrace.decode.format import SKIP
from headrace.features.naming import MAX_NESTING
from headrace.kernels.columns import (
    CAPACITY,
    COUNT,
    ITEM_BYTES,
    NO_SLOT,
    ROWS,
    WIDTH,
    WORD,
    add_items,
    cell,
    mark,
    put_integer,
    put_real,
    put_span,
    roll_back,
)
from headrace.kernels.decimal import read_decimal
from headrace.kernels.jit import Bytes, Ints, helper, kernel
from headrace.kernels.memory import copy, load, store
from headrace.kernels.varint import CUT_SHORT, read_zigzag

# An instruction is a row of four numbers. With NO_SLOT, a value is checked and passed over.
# JUMP is a distance from the instruction, and DATA a position in the plan's constants.
OP, SLOT, SIZE, JUMP = range(4)
LEVEL, DATA = SLOT, JUMP
INSTRUCTION_COLUMNS = 4

(
    BOOLEAN,
    INT,
    LONG,
    FLOAT,
    DOUBLE,
    BYTES,  # SIZE bytes, or SIZED or REST.
    DECIMAL,  # As BYTES, divided by the power of ten at DATA.
    ENUM,  # An index into SIZE symbol spans at DATA.
    SET_MASK,
    OPTIONAL,  # A union whose branch SIZE is null. Jumps on null, and otherwise sets the mask.
    UNION,  # Goes to one of the SIZE instructions that follow.
    GO_TO,
    OPEN_ARRAY,
    BLOCK,  # Adds items of at least SIZE bytes to LEVEL. After the last block, jumps.
    COPY_ITEMS,  # The whole block, where items are written as the slot holds them. Jumps back to BLOCK.
    NEXT_ITEM,  # Jumps back to the first instruction of an item, or at the end of a block to the one before.
    CALL,
    RETURN,
    START_CAPTURE,
    END_CAPTURE,  # The bytes since START_CAPTURE are the value.
    ENTER_DEFAULT,  # Reads on from SIZE bytes at DATA, in place of the message.
    LEAVE_DEFAULT,
    FAIL,  # A branch that the reader cannot read.
    END,
) = range(24)

SIZED, REST = -1, -2
NO_LEVEL = NO_SLOT
NO_SYMBOL = -1

OK = FINISHED
(
    TRUNCATED,
    TRAILING_BYTES,
    BAD_VARINT,
    BAD_BOOLEAN,
    BAD_INT,
    BAD_LENGTH,
    BAD_UNION_INDEX,
    BAD_ENUM_INDEX,
    UNREADABLE,
    TOO_DEEP,
    TOO_LARGE,
) = range(FIRST_FAULT, FIRST_FAULT + 11)

# The stack has a frame for each open array and each call. A call saves where to return to.
ITEMS_LEFT, SAVED = range(2)
STACK_SHAPE = (MAX_NESTING, 2)

# Columns of the table that says where each plan starts.
CODE_START, CONSTANTS_START = range(2)

_FORMS = np.array([FORM_BOOLEAN, FORM_INT, FORM_LONG, FORM_FLOAT, FORM_DOUBLE, FORM_BYTES])
_FLOAT_BYTES = 4
_SYMBOL_BYTES = 2 * WORD


@helper
def _varint_status(pos: int) -> int:
    return OK if pos >= 0 else TRUNCATED if pos == CUT_SHORT else BAD_VARINT


@helper
def _read_index(data: Bytes, pos: int, end: int, count: int, out_of_range: int) -> tuple[int, int, int]:
    """Return (status, index, next position)."""
    index, pos = read_zigzag(data, pos, end)
    return _varint_status(pos) if pos < 0 or 0 <= index < count else out_of_range, index, pos


@helper
def _read_extent(data: Bytes, pos: int, end: int, size: int) -> tuple[int, int, int]:
    """Return (status, start, end) of some bytes."""
    if size == REST:
        size = end - pos
    elif size == SIZED:
        size, pos = read_zigzag(data, pos, end)
        if pos < 0:
            return _varint_status(pos), pos, pos
    return BAD_LENGTH if size < 0 else TRUNCATED if size > end - pos else OK, pos, pos + size


@helper
def _read_block_count(data: Bytes, pos: int, end: int, min_item_bytes: int) -> tuple[int, int, int]:
    """Return (status, count, next position). A count that the rest of the body cannot hold is a fault."""
    count, pos = read_zigzag(data, pos, end)
    if pos >= 0 and count < 0:
        count = -count
        _block_bytes, pos = read_zigzag(data, pos, end)
    if pos < 0 or count < 0:
        return BAD_LENGTH if pos >= 0 else _varint_status(pos), 0, pos
    fits = min_item_bytes == 0 or (count <= end - pos and count * min_item_bytes <= end - pos)
    return OK if fits else TRUNCATED, count, pos


@helper
def _is_last_block(data: Bytes, pos: int, end: int) -> bool:
    """An array ends with a block of no items. Seeing that here spares a turn of BLOCK."""
    return pos < end and load(data, pos, np.uint8) == 0


@helper
def _check_capacity(levels: Ints, level: int, count: int, budget: int) -> tuple[int, int]:
    """Return (status, the budget of bytes that is left) for adding items to a level."""
    cost = count * max(levels[level, ITEM_BYTES], WORD if level == ROWS else 1)
    if count > budget or cost > budget:
        return TOO_LARGE, budget
    return NEEDS_CAPACITY if levels[level, COUNT] + count > levels[level, CAPACITY] else OK, budget - cost


@helper
def _find_scalars(code: Ints, slots: Ints, scalars: Ints) -> None:
    for pc in range(len(code)):
        is_optional = code[pc, OP] == OPTIONAL and code[pc, JUMP] == OPTIONAL_STEP
        value = pc + is_optional
        op, slot = code[value, OP], code[value, SLOT]
        form = _FORMS[op] if op < BYTES or (op == BYTES and code[value, SIZE] == SIZED) else NOT_SCALAR
        describe_scalar(scalars, pc, form, slots, slot if form else NO_SLOT)
        if is_optional:
            describe_null(scalars, pc, code[pc, SIZE], slots, code[pc, SLOT])


@helper
def _read_record(
    code: Ints,
    scalars: Ints,
    pc: int,
    constants: int,
    data: Bytes,
    pos: int,
    end: int,
    arena: Bytes,
    slots: Ints,
    levels: Ints,
    stack: Ints,
    item: int,
    budget: int,
) -> tuple[int, int, int, int]:
    """Return (status, instruction, next position, budget).

    For NEEDS_CAPACITY, return (status, level, items, budget).
    """
    depth = capture_start = message_pos = message_end = 0
    status = OK
    while True:
        pc, pos = read_scalars(scalars, pc, data, pos, end, arena, item)
        op, slot, step = code[np.uint64(pc), OP], code[np.uint64(pc), SLOT], 1
        if op == NEXT_ITEM:
            left = stack[depth - 1, ITEMS_LEFT] = stack[depth - 1, ITEMS_LEFT] - 1
            if left == 0 and _is_last_block(data, pos, end):
                item, depth, pos = stack[depth - 1, SAVED], depth - 1, pos + 1
            else:
                item, step = item + 1, code[pc, JUMP] - (left == 0)
        elif op == OPEN_ARRAY and depth < MAX_NESTING and _is_last_block(data, pos, end):
            step, pos = 1 + code[pc + 1, JUMP], pos + 1
        elif op == FLOAT:
            if end - pos < _FLOAT_BYTES:
                status = TRUNCATED
            elif slot != NO_SLOT:
                put_real(arena, slots, slot, item, load(data, pos, np.float32))
            pos += _FLOAT_BYTES
        elif op == DOUBLE:
            if end - pos < WORD:
                status = TRUNCATED
            elif slot != NO_SLOT:
                put_real(arena, slots, slot, item, load(data, pos, np.float64))
            pos += WORD
        elif op == INT or op == LONG:  # noqa: SIM109 - a chain of == compiles to a jump table.
            value, pos = read_zigzag(data, pos, end)
            status = BAD_INT if op == INT and pos >= 0 and value != np.int32(value) else _varint_status(pos)
            if slot != NO_SLOT:
                put_integer(arena, slots, slot, item, value)
        elif op == BOOLEAN:
            status = TRUNCATED if pos == end else BAD_BOOLEAN if load(data, pos, np.uint8) > 1 else OK
            if status == OK and slot != NO_SLOT:
                put_integer(arena, slots, slot, item, load(data, pos, np.uint8))
            pos += 1
        elif op == BYTES:
            status, start, pos = _read_extent(data, pos, end, code[pc, SIZE])
            if slot != NO_SLOT:
                put_span(arena, slots, slot, item, start, pos - start)
        elif op == DECIMAL:
            status, start, pos = _read_extent(data, pos, end, code[pc, SIZE])
            if status == OK:
                at = constants + code[pc, DATA]
                power, power_rest = load(data, at, np.float64), load(data, at + WORD, np.float64)
                put_real(arena, slots, slot, item, read_decimal(data, start, pos, power, power_rest))
        elif op == ENUM:
            status, index, pos = _read_index(data, pos, end, code[pc, SIZE], BAD_ENUM_INDEX)
            if status == OK and slot != NO_SLOT:
                at = constants + code[pc, DATA] + index * _SYMBOL_BYTES
                start, length = load(data, at, np.int64), load(data, at + WORD, np.int64)
                put_span(arena, slots, slot, item, constants + start, length)
                budget -= length
                status = UNREADABLE if start == NO_SYMBOL else TOO_LARGE if budget < 0 else OK
        elif op == OPTIONAL:
            status, index, pos = _read_index(data, pos, end, 2, BAD_UNION_INDEX)
            if index == code[pc, SIZE]:
                step = code[pc, JUMP]
            elif slot != NO_SLOT:
                store(arena, cell(slots, slot, item), np.uint8(True))
        elif op == SET_MASK:
            store(arena, cell(slots, slot, item), np.uint8(True))
        elif op == UNION:
            status, index, pos = _read_index(data, pos, end, code[pc, SIZE], BAD_UNION_INDEX)
            step += index
        elif op == GO_TO:
            step = code[pc, JUMP]
        elif op == OPEN_ARRAY or op == CALL:  # noqa: SIM109
            if depth == MAX_NESTING:
                return TOO_DEEP, pc, pos, budget
            stack[depth, SAVED] = pc + 1 if op == CALL else item
            step = code[pc, JUMP] if op == CALL else 1
            depth += 1
        elif op == BLOCK:
            status, count, pos = _read_block_count(data, pos, end, code[pc, SIZE])
            stack[depth - 1, ITEMS_LEFT], item, level = count, stack[depth - 1, SAVED], code[pc, LEVEL]
            if count == 0:
                step = code[pc, JUMP]
                depth -= 1
            elif status == OK and level != NO_LEVEL:
                status, budget = _check_capacity(levels, level, count, budget)
                if status == NEEDS_CAPACITY:
                    return status, level, levels[level, COUNT] + count, budget
                if status == OK:
                    item = add_items(arena, slots, levels, level, item, count)
            elif code[pc, SIZE] == 0:
                step = 0  # Nothing to read and nothing to keep, however many items there are.
        elif op == COPY_ITEMS:
            size = stack[depth - 1, ITEMS_LEFT] * slots[slot, WIDTH]
            copy(arena, cell(slots, slot, item), data, pos, size)
            pos += size
            step = code[pc, JUMP]
        elif op == RETURN:
            depth -= 1
            step = stack[depth, SAVED] - pc
        elif op == START_CAPTURE:
            capture_start = pos
        elif op == END_CAPTURE:
            put_span(arena, slots, slot, item, capture_start, pos - capture_start)
        elif op == ENTER_DEFAULT:
            message_pos, message_end = pos, end
            pos = constants + code[pc, DATA]
            end = pos + code[pc, SIZE]
            budget -= code[pc, SIZE]
            status = TOO_LARGE if budget < 0 else OK
        elif op == LEAVE_DEFAULT:
            pos, end = message_pos, message_end
        else:
            return OK if op == END else UNREADABLE, pc, pos, budget
        if status != OK:
            return status, pc, pos, budget
        pc += step


@kernel
def decode_bodies(
    program: tuple[Ints, Ints],
    scalars: Ints,
    bodies: tuple[Bytes, Ints, Ints, Ints, Ints],
    batch: BatchArrays,
    stack: Ints,
    batch_bytes: Ints,
    first_body: int,
    failures: Ints,
    limit_bytes: int,
) -> tuple[int, int, int, int]:
    """A driver's Step. `batch_bytes[0]` carries the batch's decoded size from call to call."""
    code, plan_starts = program
    data, starts, ends, plans, record_counts = bodies
    arena, slots, levels = batch
    _find_scalars(code, slots, scalars)
    for body in range(first_body, len(starts)):
        if batch_bytes[0] >= limit_bytes:
            return BATCH_FULL, body, 0, 0
        plan, row, pos, end = plans[body], levels[ROWS, COUNT], starts[body], ends[body]
        if plan == SKIP:
            continue
        entry, constants = plan_starts[plan, CODE_START], plan_starts[plan, CONSTANTS_START]
        status, budget = _check_capacity(levels, ROWS, record_counts[body], limit_bytes)
        if status == NEEDS_CAPACITY:
            return status, body, ROWS, row + record_counts[body]
        if status != OK:
            failures[body, STATUS], failures[body, WHERE] = status, entry
            continue
        mark(levels)
        levels[ROWS, COUNT] += record_counts[body]
        where = entry
        while status == OK and row < levels[ROWS, COUNT]:
            status, where, pos, budget = _read_record(
                code, scalars, entry, constants, data, pos, end, arena, slots, levels, stack, row, budget
            )
            row += 1
        if status != OK or pos != end:
            roll_back(arena, slots, levels)
            if status == NEEDS_CAPACITY:
                return status, body, where, pos
            failures[body, STATUS], failures[body, WHERE] = TRAILING_BYTES if status == OK else status, where
            continue
        batch_bytes[0] += limit_bytes - budget
    return FINISHED, len(starts), 0, 0
