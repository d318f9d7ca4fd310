"""The Format, Reader and BodyDecoder for Protobuf."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import STATUS, BatchArrays, KernelDriver, link, too_large, wire_fault
from headrace.decode.format import Bodies, Rows, SchemaSource
from headrace.decode.protobuf import kernel
from headrace.decode.protobuf.compiler import ProtobufPlan, compile_plan
from headrace.decode.protobuf.descriptors import ProtoFiles
from headrace.decode.protobuf.nodes import MessageNode
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.features.naming import MAX_NESTING, collect_features
from headrace.kernels.hash_table import new_table
from headrace.kernels.jit import Ints, as_bytes

_FIRST_TABLE_ROWS = 256
_TABLE_GROWTH = 4
# An enum number of one byte has up to three digits, and longer ones fewer to a byte.
_EXTRA_PER_INPUT_BYTE = 3


class ProtobufDecoder:
    def __init__(
        self, reader: Descriptor, layout: Layout, limits: Limits, inferred: bool, files: ProtoFiles
    ) -> None:
        """`files` are the reader's. They supply an import that a writer's schema has no reference for."""
        self._files = files
        self._reader, self._layout, self._limits, self._inferred = reader, layout, limits, inferred
        self._driver = KernelDriver(layout)

    def compile(self, writer: SchemaSource | None) -> ProtobufPlan:
        written = self._reader
        if writer is not None:
            written = ProtoFiles.from_source(writer, self._files).by_indexes(writer.message_indexes or (0,))
        return compile_plan(written, self._reader, self._layout, self._inferred)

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
        return rows


class ProtobufReader:
    def __init__(self, files: ProtoFiles, message_type: Descriptor) -> None:
        self.files, self.message_type = files, message_type
        self.features = collect_features(MessageNode(message_type).features())

    @cached_property
    def text(self) -> str:
        return self.files.to_text(self.message_type)

    @property
    def source(self) -> SchemaSource:
        return self.files.source(self.message_type)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        return MessageNode(self.message_type).defaults(existing)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> ProtobufDecoder:
        return ProtobufDecoder(self.message_type, layout, limits, inferred, self.files)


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
        if writer.message_indexes and not self._config.message_type:
            return ProtobufReader(files, files.by_indexes(writer.message_indexes))
        if reader := self._reader_for(files):
            return reader
        raise Fault(Reason.UNKNOWN_SCHEMA, _choose_a_type(files))

    def reader(self, text: str) -> ProtobufReader:
        return ProtobufReader(*ProtoFiles.from_text(text))

    def _reader_for(self, files: ProtoFiles) -> ProtobufReader | None:
        """The configured type, or else the only one that could be meant."""
        names = [self._config.message_type] if self._config.message_type else files.top_level_names()
        return ProtobufReader(files, files.by_name(names[0])) if len(names) == 1 else None


def _choose_a_type(files: ProtoFiles) -> str:
    return f"set `message_type`: the schema's last file has {', '.join(files.top_level_names()) or 'no type'}"
