"""The Format, Reader and BodyDecoder for Protobuf."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import STATUS, BatchArrays, KernelDriver, link, too_large, wire_fault
from headrace.decode.format import Bodies, Rows, SchemaSource
from headrace.decode.protobuf import evolve, kernel
from headrace.decode.protobuf.compatibility import check_same_type
from headrace.decode.protobuf.compiler import ProtobufPlan, compile_plan
from headrace.decode.protobuf.decimals import DecimalNumbers
from headrace.decode.protobuf.descriptors import ProtoFiles, name_in_package
from headrace.decode.protobuf.nodes import MessageNode
from headrace.decode.protobuf.types import MessageType, message_type_of
from headrace.errors import Fault, OtherType, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.features.naming import MAX_NESTING, collect_features
from headrace.kernels.hash_table import new_table
from headrace.kernels.jit import Ints, as_bytes

_FIRST_TABLE_ROWS = 256
_TABLE_GROWTH = 4
# An enum number of one byte has up to three digits, and longer ones fewer to a byte.
_EXTRA_PER_INPUT_BYTE = 3


@dataclass(frozen=True)
class _ReaderSource(SchemaSource):
    """Its text is a reader's. A registry's form has no place for what writers or other files have added."""


class ProtobufDecoder:
    def __init__(
        self, reader: "ProtobufReader", layout: Layout, limits: Limits, inferred: bool, evolves: bool
    ) -> None:
        self._reader, self._limits, self._inferred, self._evolves = reader, limits, inferred, evolves
        self._decimals = DecimalNumbers(reader.root, layout)
        self._driver = KernelDriver(self._decimals.layout)

    def compile(self, writer: SchemaSource | None) -> ProtobufPlan:
        root = self._reader.root
        written = root.type if writer is None else self._reader.written_type(writer)
        return compile_plan(written, root, self._decimals.layout, self._inferred, self._evolves)

    def decode(self, bodies: Bodies, plans: Sequence[ProtobufPlan]) -> Rows:
        heap, program = link(bodies, plans, kernel.PLAN_COLUMNS)
        inputs = (as_bytes(heap), bodies.starts, bodies.ends, bodies.plans)
        limit_bytes = int(self._limits.decoded_size)
        state = np.zeros((max((len(plan.code) for plan in plans), default=0), kernel.STATE_COLUMNS), np.int64)
        extra = np.empty(_EXTRA_PER_INPUT_BYTE * len(bodies.data), np.uint8)
        open_groups, counters = np.empty(MAX_NESTING, np.int64), np.zeros(kernel.COUNTERS, np.int64)
        table = new_table(_FIRST_TABLE_ROWS)

        def step(batch: BatchArrays, body: int, failures: Ints) -> tuple[int, int, int, int]:
            nonlocal table
            while True:
                scratch = (state, table, extra, open_groups, counters)
                status, body, where, amount = kernel.decode_bodies(
                    program, inputs, batch, scratch, body, failures, limit_bytes
                )
                if status != kernel.NEEDS_TABLE:
                    return status, body, where, amount
                if table.nbytes * _TABLE_GROWTH <= limit_bytes:
                    table = new_table((len(table) - 1) * _TABLE_GROWTH)
                else:
                    failures[body, STATUS] = kernel.TOO_LARGE
                    body += 1

        def explain(status: int, plan: int, row: int) -> Fault:
            if status == kernel.TOO_LARGE:
                return too_large(self._limits)
            return wire_fault(status, plans[plan].field_names[row])

        rows = self._driver.run(bodies, heap, step, explain)
        if counters[kernel.EXTRA_BYTES]:
            rows.batch.heap += extra[: counters[kernel.EXTRA_BYTES]].tobytes()
        return rows._replace(batch=self._decimals.fill(rows.batch))


class ProtobufReader:
    def __init__(
        self,
        files: ProtoFiles,
        message_type: Descriptor,
        evolved: MessageNode | None = None,
        evolves: bool = False,
    ) -> None:
        """`evolved` is what writers have made of the type, and `evolves` is the topic's setting."""
        self.files, self.message_type = files, message_type
        self._is_evolved, self._evolves = evolved is not None, evolves
        self.root = evolved or MessageNode(message_type_of(message_type))
        try:
            self.features = collect_features(self.root.features())
        except SchemaError:
            if evolved:
                raise
            # Features that nobody has asked for must not take a schema past a limit.
            self.root = MessageNode(self.root.type, with_opt_in=False)
            self.features = collect_features(self.root.features())

    @classmethod
    def from_text(cls, text: str, evolves: bool = False) -> "ProtobufReader":
        files, message_type, evolved = ProtoFiles.from_text(text)
        return cls(files, message_type, evolve.from_json(evolved) if evolved else None, evolves)

    @cached_property
    def text(self) -> str:
        return self.files.to_text(self.message_type, evolve.to_json(self.root) if self._is_evolved else None)

    @property
    def source(self) -> SchemaSource:
        return _ReaderSource(self.text)

    def written_type(self, writer: SchemaSource) -> MessageType:
        """The reader's files supply an import that a writer's schema has no reference for."""
        if isinstance(writer, _ReaderSource):
            return self.from_text(writer.text).root.type
        files = ProtoFiles.from_source(writer, self.files)
        return message_type_of(files.by_indexes(writer.message_indexes or (0,)))

    def extended(self, writer: SchemaSource) -> "ProtobufReader":
        written = self.written_type(writer)
        check_same_type(written, self.root.type)
        if (merged := evolve.merged(self.root, written)) is self.root.type:
            return self
        # A configured schema's files are newer than the dataset's, so they are the ones to supply imports.
        base = self.from_text(writer.text) if isinstance(writer, _ReaderSource) else self
        root = MessageNode(merged, self.root.with_opt_in)
        return ProtobufReader(base.files, base.message_type, root, self._evolves)

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> "ProtobufReader":
        return self  # Every field has a default.

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        return self.root.defaults(existing)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> ProtobufDecoder:
        return ProtobufDecoder(self, layout, limits, inferred, self._evolves or self._is_evolved)


class ProtobufFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> ProtobufReader | None:
        if not self._config.schema_paths:
            return None
        files = ProtoFiles.from_paths(self._config.schema_paths)
        if reader := self._reader_for(files):
            return reader
        raise SchemaError(_choose_a_type(files))

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> ProtobufReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        files = ProtoFiles.from_source(writer)
        if writer.message_indexes:
            written = files.by_indexes(writer.message_indexes)
            self._check_is_named(written)
            return ProtobufReader(files, written, evolves=self._config.evolve)
        if reader := self._reader_for(files):
            return reader
        raise Fault(Reason.UNKNOWN_SCHEMA, _choose_a_type(files))

    def reader(self, text: str) -> ProtobufReader:
        return ProtobufReader.from_text(text, self._config.evolve)

    def _check_is_named(self, written: Descriptor) -> None:
        named = self._config.message_type
        if named and named.lstrip(".") != written.full_name and named != name_in_package(written):
            raise OtherType(f"the message's type is {written.full_name}, and `message_type` is {named}")

    def _reader_for(self, files: ProtoFiles) -> ProtobufReader | None:
        """The configured type, or else the only one that could be meant."""
        names = [self._config.message_type] if self._config.message_type else files.top_level_names()
        if len(names) != 1:
            return None
        return ProtobufReader(files, files.by_name(names[0]), evolves=self._config.evolve)


def _choose_a_type(files: ProtoFiles) -> str:
    return f"set `message_type`: the schema's last file has {', '.join(files.top_level_names()) or 'no type'}"
