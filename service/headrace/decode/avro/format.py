"""The Format, Reader and BodyDecoder for Avro."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.avro import kernel
from headrace.decode.avro.compiler import AvroCompiler, paths_containing
from headrace.decode.avro.encoding import encode_default
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.plan import AvroPlan
from headrace.decode.avro.schema import parse_schema, render
from headrace.decode.driver import BatchArrays, KernelDriver, link, too_large
from headrace.decode.format import Bodies, Rows, SchemaSource, null_in_older_rows
from headrace.decode.types import Field, Node, Type, features_of
from headrace.errors import Fault, Reason
from headrace.features.batch import Layout
from headrace.features.evolve import default_to_json
from headrace.features.naming import MAX_NESTING
from headrace.kernels.jit import Ints, as_bytes

_FAULTS = {
    kernel.TRUNCATED: (Reason.TRUNCATED, "the body ends inside {field}"),
    kernel.TRAILING_BYTES: (Reason.TRAILING_BYTES, "bytes are left over after the last field"),
    kernel.BAD_VARINT: (Reason.MALFORMED, "{field} has a number of more than 64 bits"),
    kernel.BAD_BOOLEAN: (Reason.MALFORMED, "{field} is a boolean that is neither 0 nor 1"),
    kernel.BAD_INT: (Reason.MALFORMED, "{field} is an int of more than 32 bits"),
    kernel.BAD_LENGTH: (Reason.MALFORMED, "{field} has a negative length"),
    kernel.BAD_UNION_INDEX: (Reason.BAD_INDEX, "{field} has an index outside its union"),
    kernel.BAD_ENUM_INDEX: (Reason.BAD_INDEX, "{field} has an index outside its enum"),
    kernel.TOO_DEEP: (Reason.OVER_LIMIT, f"{{field}} is nested past the limit of {MAX_NESTING} levels"),
}


class AvroDecoder:
    """Compiles writer schemas and runs their plans.

    Threads can share it, since each call has its own batch and stack.
    """

    def __init__(
        self, reader: Type, layout: Layout, limits: Limits, open_enums: bool, unsized_bytes: bool
    ) -> None:
        self._reader, self._layout, self._limits = reader, layout, limits
        self._open_enums, self._unsized_bytes = open_enums, unsized_bytes
        self._selected_paths = paths_containing(layout.slot_by_source)
        self._driver = KernelDriver(layout)

    def compiler(self) -> AvroCompiler:
        return AvroCompiler(self._layout, self._selected_paths, self._open_enums)

    def compile(self, writer: SchemaSource | None) -> AvroPlan:
        written = self._reader if writer is None else parse_schema(writer)
        return self.compiler().message(written, self._reader, self._unsized_bytes)

    def decode(self, bodies: Bodies, plans: Sequence[AvroPlan]) -> Rows:
        heap, (code, plan_starts) = link(bodies, plans, kernel.INSTRUCTION_COLUMNS)
        inputs = (as_bytes(heap), bodies.starts, bodies.ends, bodies.plans, bodies.record_counts)
        limit_bytes = int(self._limits.decoded_size)
        stack, batch_bytes = np.empty(kernel.STACK_SHAPE, np.int64), np.zeros(1, np.int64)

        def step(batch: BatchArrays, body: int, failures: Ints) -> tuple[int, int, int, int]:
            return kernel.decode_bodies(
                (code, plan_starts), inputs, batch, stack, batch_bytes, body, failures, limit_bytes
            )

        def explain(status: int, index: int, where: int) -> Fault:
            return self._fault(status, plans[index], where - plan_starts[index, kernel.CODE_START])

        return self._driver.run(bodies, heap, step, explain)

    def _fault(self, status: int, plan: AvroPlan, instruction: int) -> Fault:
        if status == kernel.TOO_LARGE:
            return too_large(self._limits)
        if status == kernel.UNREADABLE:
            return Fault(Reason.INCOMPATIBLE_SCHEMA, plan.errors[instruction])
        reason, detail = _FAULTS[status]
        return Fault(reason, detail.format(field=plan.field_names[instruction]))


class AvroReader:
    def __init__(self, schema: Type, unsized_bytes: bool = False) -> None:
        self.schema = schema
        self.features = features_of(schema)
        self._unsized_bytes = unsized_bytes

    @cached_property
    def text(self) -> str:
        return render(self.schema)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> AvroDecoder:
        return AvroDecoder(self.schema, layout, limits, inferred, self._unsized_bytes)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """New fields take their defaults. What is nullable and has none, a new branch included, is null."""
        fields = list(_new_fields(Node(self.schema), paths_containing(existing)))
        decoder = self.decoder(Layout(self.features), Limits(), inferred=False)
        row = next(decoder.decode(Bodies.join([b""]), [decoder.compiler().defaults(fields)]).batch.rows(), {})
        known = {feature.name for _, node in fields for feature in node.features()}
        known.update(feature.name for feature in null_in_older_rows(self.features, existing))
        return {name: default_to_json(row[name]) for name in row if name in known and name not in existing}


def _new_fields(node: Node, old_paths: set[str]) -> Iterator[tuple[Field, Node]]:
    """The outermost fields, outside any array, that hold no old feature and have a default."""
    for _, record, _ in node.branches():
        for field in record.fields if record.path.dotted in old_paths else ():
            child = record.child(field)
            if child.path.dotted in old_paths:
                yield from _new_fields(child, old_paths)
            elif encode_default(field) is not None:
                yield field, child


class AvroFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> AvroReader | None:
        if not self._config.schema_paths:
            return None
        files = read_schema_files(self._config.schema_paths)
        return self._reader(reader_file(files, self._config.message_type).schema)

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> AvroReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        return self._reader(parse_schema(writer))

    def reader(self, text: str) -> AvroReader:
        return self._reader(parse_schema(SchemaSource(text)))

    def _reader(self, schema: Type) -> AvroReader:
        return AvroReader(schema, unsized_bytes=self._config.framing == "confluent")
