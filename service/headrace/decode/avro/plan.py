"""A plan is the program that the kernel runs for one writer schema. The builder emits its instructions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from headrace.decode.avro import kernel as ops
from headrace.decode.avro.schema import min_bytes
from headrace.decode.format import schema_fault
from headrace.decode.types import Array, Enum, Fixed, Map, Record, Type, Union
from headrace.errors import Fault, IncompatibleSchema, SchemaError
from headrace.features.feature import LogicalType
from headrace.kernels.columns import NO_SLOT
from headrace.kernels.jit import Ints

MAX_INSTRUCTIONS = 500_000

_NUMBER_OPS = {
    "boolean": ops.BOOLEAN,
    "int": ops.INT,
    "long": ops.LONG,
    "float": ops.FLOAT,
    "double": ops.DOUBLE,
}


@dataclass(frozen=True)
class AvroPlan:
    code: Ints
    constants: bytes
    field_names: list[str]
    """For each instruction, the field that it reads, for errors."""
    errors: dict[int, Fault]
    """By instruction: why the reader cannot read a value that the writer may or may not send."""
    dropped_fields: tuple[str, ...]
    time_units: dict[str, LogicalType]


class PlanBuilder:
    """Knows how a writer's values are laid out, and nothing of the reader."""

    def __init__(self) -> None:
        self.field_name = ""
        self._code: list[list[int]] = []
        self._field_names: list[str] = []
        self._errors: dict[int, Fault] = {}
        self._constants = bytearray()
        self._constant_positions: dict[bytes, int] = {}
        self._calls: list[tuple[int, Record]] = []
        self._steps = 0

    @property
    def next_index(self) -> int:
        return len(self._code)

    def emit(self, op: int, slot: int = NO_SLOT, size: int = 0, argument: int = 0) -> int:
        self.count_work()
        self._code.append([op, slot, size, argument])
        self._field_names.append(self.field_name)
        return self.next_index - 1

    def count_work(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_INSTRUCTIONS:
            raise SchemaError(f"the schema expands past the limit of {MAX_INSTRUCTIONS:,} steps")

    def set_jump(self, instruction: int, target: int) -> None:
        self._code[instruction][ops.JUMP] = target - instruction

    def set_error(self, instruction: int, error: IncompatibleSchema) -> None:
        self._errors[instruction] = schema_fault(error)

    def discard_from(self, instruction: int) -> None:
        del self._code[instruction:], self._field_names[instruction:]
        while self._calls and self._calls[-1][0] >= instruction:
            self._calls.pop()

    def constant(self, content: bytes) -> int:
        if content not in self._constant_positions:
            self._constant_positions[content] = len(self._constants)
            self._constants += content
        return self._constant_positions[content]

    def scalar(self, written: Type, slot: int) -> None:
        if written.kind in _NUMBER_OPS:
            self.emit(_NUMBER_OPS[written.kind], slot)
        else:
            self.emit(ops.BYTES, slot, self.extent(written))

    def extent(self, written: Type) -> int:
        return written.size if isinstance(written, Fixed) else ops.SIZED

    @contextmanager
    def array(self, written: Array | Map, level: int) -> Iterator[None]:
        """Emit the loop over an array or a map. The `with` block emits the instructions for one item."""
        item_bytes = min_bytes(written.items) if isinstance(written, Array) else 1 + min_bytes(written.values)
        self.emit(ops.OPEN_ARRAY)
        block = self.emit(ops.BLOCK, level, item_bytes)
        yield
        if self._code[-1][ops.OP] == ops.COPY_ITEMS and self.next_index == block + 2:
            self.set_jump(block + 1, block)
        else:
            self.set_jump(self.emit(ops.NEXT_ITEM), block + 1)
        self.set_jump(block, self.next_index)

    def union(self, written: Union) -> Iterator[Type]:
        """Emit a union's jump table. Yields each branch, for the caller to emit its instructions."""
        self.emit(ops.UNION, size=len(written.branches))
        table = [self.emit(ops.GO_TO) for _ in written.branches]
        exits = []
        for entry, branch in zip(table, written.branches, strict=True):
            self.set_jump(entry, self.next_index)
            yield branch
            exits.append(self.emit(ops.GO_TO))
        for instruction in exits:
            self.set_jump(instruction, self.next_index)

    def skip(self, written: Type) -> None:
        """Emit instructions that check a value and keep nothing of it."""
        match written:
            case _ if min_bytes(written) == 0:
                pass
            case Record():
                # A routine for each record keeps the plan as small as the schema, and allows recursion.
                self._calls.append((self.emit(ops.CALL), written))
            case Array():
                with self.array(written, ops.NO_LEVEL):
                    self.skip(written.items)
            case Map():
                with self.array(written, ops.NO_LEVEL):
                    self.emit(ops.BYTES, size=ops.SIZED)
                    self.skip(written.values)
            case Union():
                for branch in self.union(written):
                    self.skip(branch)
            case Enum():
                self.emit(ops.ENUM, size=len(written.symbols))
            case _:
                self.scalar(written, NO_SLOT)

    def finish(self, dropped_fields: tuple[str, ...], time_units: dict[str, LogicalType]) -> AvroPlan:
        self.field_name = ""
        self.emit(ops.END)
        routines: dict[Record, int] = {}
        while self._calls:
            call, record = self._calls.pop()
            if record not in routines:
                routines[record] = self.next_index
                for each in record.fields:
                    self.field_name = f"{record.full_name}.{each.name}"
                    self.skip(each.type)
                self.emit(ops.RETURN)
            self.set_jump(call, routines[record])
        code = np.array(self._code, np.int64)
        return AvroPlan(
            code, bytes(self._constants), self._field_names, self._errors, dropped_fields, time_units
        )
