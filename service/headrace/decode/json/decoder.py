"""The BodyDecoder for JSON: it scans a batch into a tape, and reads the tape into a Batch."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from headrace.config import Limits
from headrace.decode.decimals import scaled_decimals
from headrace.decode.driver import BatchArrays, KernelDriver
from headrace.decode.format import SKIP, Bodies, DroppedKeys, Rows, SchemaSource
from headrace.decode.json import kernel
from headrace.decode.json import program as ops
from headrace.decode.json.compatibility import check_same_type, compare_schemas
from headrace.decode.json.compiler import CompiledReader, Options, compile_reader, scale_of
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.faults import explain
from headrace.decode.json.kernel import NOTE_ITEM, NOTE_STEP, NOTE_TOKEN
from headrace.decode.json.strings import write_json, write_latin1
from headrace.decode.json.tape import Tape, table_for
from headrace.decode.json.unknown_keys import UnknownKeys, UnknownKeysHandler, report_dropped
from headrace.decode.json.values import non_null_branches
from headrace.decode.times import unit_changes
from headrace.decode.types import Field, Node, Type, decimal_of
from headrace.errors import Fault
from headrace.features.batch import Batch, Layout
from headrace.features.evolve import default_to_json
from headrace.features.feature import FeatureSet, LogicalType
from headrace.kernels.columns import NO_SLOT
from headrace.kernels.jit import Ints

__all__ = ["JsonDecoder", "JsonPlan", "check_same_type", "checked", "field_defaults"]

# Tokens take several times the memory of their text, so only this much is scanned at a time.
_TEXT_BYTES_AT_ONCE = 4 * 2**20


@dataclass(frozen=True)
class JsonPlan:
    """Messages name their own keys, so all writers share the reader's program. This is how they differ."""

    dropped: DroppedKeys
    settings: Ints
    """Its row in the kernel's table of plans."""
    rewrites: tuple[Callable[[Tape, Ints], None], ...] = ()
    """Each changes the tokens of the given rows before they are read."""
    blanks: Mapping[str, Any] | None = None
    """`Options.blanks`, for the plans that set FILLS_BLANKS. All of one decoder's plans have the same."""

    @property
    def dropped_fields(self) -> Mapping[str, None]:
        return self.dropped.dropped_fields

    @property
    def time_units(self) -> Mapping[str, LogicalType]:
        return self.dropped.time_units


class JsonDecoder:
    """`on_unknown_keys` gets the text of each otherwise good message that has a value for a key that the
    reader lacks. If it returns a Fault, the message is bad. If not, those keys are ignored from then on.

    `is_avro` says that the reader's schema is in Avro's language. It counts where no writer is named.
    """

    def __init__(
        self,
        reader: Type | Node,
        layout: Layout,
        limits: Limits,
        open_enums: bool,
        tells_types_by_name: bool,
        on_unknown_keys: UnknownKeysHandler | None = None,
        is_avro: bool = False,
        verbatim: bool = False,
        avro_encoding: bool = False,
    ) -> None:
        self._reader = reader if isinstance(reader, Node) else Node(reader)
        self._layout, self._limits = layout, limits
        self._tells_types_by_name, self._is_avro = tells_types_by_name, is_avro
        self._unknown_keys, self._driver = UnknownKeys(on_unknown_keys), KernelDriver(layout)
        self._reads_records = all(each.node.is_expanded_record for each in non_null_branches(self._reader))
        self._options = Options(open_enums, verbatim, avro_encoding)

    @cached_property
    def _compiled(self) -> CompiledReader:
        return compile_reader(self._reader, self._layout, self._options)

    def compile(self, writer: SchemaSource | None) -> JsonPlan:
        dropped, settings = DroppedKeys(), ops.plan_row(len(self._layout.features))
        settings[ops.UNWRAPS] = self._is_avro
        if writer is not None:
            documents = SchemaDocuments.from_source(writer)
            written, settings[ops.UNWRAPS] = documents.parse(), documents.is_avro
            if self._tells_types_by_name:
                check_same_type(self._reader.type, written, by_name=True)
            dropped = compare_schemas(written, self._reader.type, self._layout)
        for feature, *ratio in unit_changes(dropped.time_units, self._layout.features):
            settings[ops.SCALES + self._layout.slot_by_source[feature.source]] = scale_of(*ratio)
        return JsonPlan(dropped, settings)

    def decode(self, bodies: Bodies, plans: Sequence[JsonPlan]) -> Rows:
        """It sets `bodies.record_counts`."""
        if plans and plans[0].blanks and not self._options.blanks:
            self._options = self._options._replace(blanks=plans[0].blanks)
            self._compiled = compile_reader(self._reader, self._layout, self._options)
        bodies = self._first_bodies(bodies)
        splits_rows = self._reads_records and bodies.may_hold_several
        tape, faults = self._compiled.constants.scan(bodies, self._limits, splits_rows)
        row_counts = np.diff(tape.row_splits)
        np.copyto(bodies.record_counts, row_counts, where=bodies.plans != SKIP)
        for index, plan in enumerate(plans):
            if plan.rewrites and len(rows := np.flatnonzero(np.repeat(bodies.plans == index, row_counts))):
                for rewrite in plan.rewrites:
                    rewrite(tape, rows)
        while True:
            bodies.plans[list(faults)] = SKIP
            (batch, read_faults, count), notes = self._read(tape, bodies, plans)
            is_key = self._compiled.program.steps[notes[:, NOTE_STEP], ops.OP] == ops.RECORD
            if not (refused := self._unknown_keys.refused(tape, notes[is_key], bodies)):
                break
            faults |= refused
        dropped = [plan.dropped for plan in plans]
        report_dropped(tape, notes[is_key], bodies.plans, dropped, self._compiled.step_nodes)
        self._finish(batch, tape, notes[~is_key])
        return Rows(
            batch, {index: each for index, each in faults.items() if index < count} | read_faults, count
        )

    def _first_bodies(self, bodies: Bodies) -> Bodies:
        """Its `plans` are a copy, and its `record_counts` a view."""
        sizes = np.cumsum(np.where(bodies.plans == SKIP, 0, bodies.ends - bodies.starts))
        most_bytes = min(_TEXT_BYTES_AT_ONCE, self._limits.decoded_size)
        first = slice(max(1, int(np.searchsorted(sizes, most_bytes, side="right"))))
        return replace(
            bodies,
            starts=bodies.starts[first],
            ends=bodies.ends[first],
            plans=bodies.plans[first].copy(),
            record_counts=bodies.record_counts[first],
        )

    def _read(self, tape: Tape, bodies: Bodies, plans: Sequence[JsonPlan]) -> tuple[Rows, Ints]:
        """Return the rows, which still need `_finish`, and the kernel's notes."""
        program, limit_bytes = self._compiled.program, int(self._limits.decoded_size)
        work = kernel.Work(
            tape.text,
            tape.tokens,
            first_token=len(self._compiled.constants.tokens),
            found=np.empty(len(program.places), np.int64),
            kept=np.empty(len(program.steps), np.int64),
            members=tape.member_table() if ops.MAP in program.steps[:, ops.OP] else table_for(0),
            stack=np.empty(kernel.STACK_SHAPE, np.int64),
            notes=np.empty((len(tape.tokens), kernel.NOTE_COLUMNS), np.int64),
            totals=np.zeros(kernel.TOTALS, np.int64),
        )
        settings = np.array([plan.settings for plan in plans], np.int64, ndmin=2)
        inputs = bodies.plans, bodies.ends - bodies.starts, tape.row_splits, tape.roots

        def step(batch: BatchArrays, body: int, failures: Ints) -> tuple[int, int, int, int]:
            return kernel.read_rows(program, settings, inputs, work, batch, body, failures, limit_bytes)

        def explain_fault(status: int, _plan: int, where: int) -> Fault:
            return explain(status, where, self._compiled, self._layout, self._limits)

        rows = self._driver.run(bodies, b"", step, explain_fault)
        return rows, work.notes[: work.totals[kernel.NOTE_COUNT]]

    def _finish(self, batch: Batch, tape: Tape, decimal_notes: Ints) -> None:
        """Write the values that the tape's text does not hold as they are, and make that text the heap."""
        steps, names = self._compiled.program.steps, self._layout.features.names
        for op, write in ((ops.BYTES, write_latin1), (ops.JSON_TEXT, write_json)):
            if slots := steps[(steps[:, ops.OP] == op) & (steps[:, ops.SLOT] != NO_SLOT), ops.SLOT].tolist():
                write(tape, [batch.cells(names[slot]) for slot in slots])
        for step in set(decimal_notes[:, NOTE_STEP].tolist()):
            notes = decimal_notes[decimal_notes[:, NOTE_STEP] == step]
            spans, decimal = (
                tape.spans(notes[:, NOTE_TOKEN]),
                decimal_of(self._compiled.step_nodes[step].type),
            )
            assert decimal is not None
            write_latin1(tape, [spans])
            numbers = scaled_decimals(tape.text, spans, np.full(len(spans), decimal.scale))
            with np.errstate(over="ignore"):  # A double beyond float32 becomes infinite, as in kernels.
                batch.cells(names[steps[step, ops.SLOT]])[notes[:, NOTE_ITEM]] = numbers
        batch.heap = tape.text[: tape.used].tobytes()


def field_defaults(fields: Sequence[tuple[Field, Node]]) -> dict[str, Any]:
    """What each feature of these fields holds where a message lacks them, as `Feature.default` has it."""
    defaults: dict[str, Any] = {}
    for field, node in fields:
        if field.json_default is not None:
            layout = Layout(FeatureSet(node.features()))
            decoder = JsonDecoder(node, layout, Limits(), open_enums=False, tells_types_by_name=False)
            bodies = replace(Bodies.join([json.dumps(field.json_default).encode()]), may_hold_several=False)
            for row in decoder.decode(bodies, [decoder.compile(None)]).batch.rows():
                defaults |= {name: default_to_json(value) for name, value in row.items()}
    return defaults


def checked(decoder: JsonDecoder, texts: Sequence[bytes]) -> Iterator[bytes]:
    plans = [decoder.compile(None)]
    bodies, done = Bodies.join(list(texts)), 0
    while done < len(texts):
        _, faults, count = decoder.decode(bodies.after(done), plans)
        yield from texts[done : done + min(faults, default=count)]
        if faults:
            first = faults[min(faults)]
            raise Fault(first.reason, first.detail)  # A shared one would collect tracebacks.
        done += count
