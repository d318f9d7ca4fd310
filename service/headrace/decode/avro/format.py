"""The Format, Reader and BodyDecoder for Avro."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.avro import kernel
from headrace.decode.avro.compiler import AvroCompiler, paths_containing
from headrace.decode.avro.encoding import encode_default
from headrace.decode.avro.files import read_schema_files, reader_file
from headrace.decode.avro.plan import AvroPlan
from headrace.decode.avro.scalars import SCALAR_COLUMNS
from headrace.decode.avro.schema import describe, parse_schema, render
from headrace.decode.driver import BatchArrays, KernelDriver, link, too_large
from headrace.decode.extension import allow_nulls, extend_type, new_fields, share_no_field
from headrace.decode.format import Bodies, Rows, SchemaSource, null_default, null_in_older_rows
from headrace.decode.resolution import best_match
from headrace.decode.types import Named, Node, Record, Type, branch_types, features_of
from headrace.errors import Fault, OtherType, Reason
from headrace.features.batch import Layout
from headrace.features.evolve import default_to_json
from headrace.features.feature import FeatureSet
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
        self, reader: Type, layout: Layout, limits: Limits, lenient: bool, unsized_bytes: bool
    ) -> None:
        self._reader, self._layout, self._limits = reader, layout, limits
        self._lenient, self._unsized_bytes = lenient, unsized_bytes
        self._selected_paths = paths_containing(layout.slot_by_source)
        self._driver = KernelDriver(layout)

    def compiler(self) -> AvroCompiler:
        return AvroCompiler(self._layout, self._selected_paths, self._lenient)

    def compile(self, writer: SchemaSource | None) -> AvroPlan:
        written = self._reader if writer is None else parse_schema(writer)
        return self.compiler().message(written, self._reader, self._unsized_bytes)

    def decode(self, bodies: Bodies, plans: Sequence[AvroPlan]) -> Rows:
        heap, (code, plan_starts) = link(bodies, plans, kernel.INSTRUCTION_COLUMNS)
        inputs = (as_bytes(heap), bodies.starts, bodies.ends, bodies.plans, bodies.record_counts)
        limit_bytes = int(self._limits.decoded_size)
        stack, batch_bytes = np.empty(kernel.STACK_SHAPE, np.int64), np.zeros(1, np.int64)
        scalars = np.empty((len(code), SCALAR_COLUMNS), np.int64)

        def step(batch: BatchArrays, body: int, failures: Ints) -> tuple[int, int, int, int]:
            return kernel.decode_bodies(
                (code, plan_starts), scalars, inputs, batch, stack, batch_bytes, body, failures, limit_bytes
            )

        def explain(status: int, index: int, where: int) -> Fault:
            return self._fault(status, plans[index], where - plan_starts[index, kernel.CODE_START])

        return self._driver.run(bodies, heap, step, explain)

    def _fault(self, status: int, plan: AvroPlan, instruction: int) -> Fault:
        if status == kernel.TOO_LARGE:
            return too_large(self._limits)
        if status == kernel.UNREADABLE:
            return plan.errors[instruction]
        reason, detail = _FAULTS[status]
        return Fault(reason, detail.format(field=plan.field_names[instruction]))


class AvroReader:
    def __init__(self, schema: Type, config: TopicConfig | None = None) -> None:
        self.schema, self._config = schema, config
        self.features = features_of(schema)

    @cached_property
    def text(self) -> str:
        return render(self.schema)

    @cached_property
    def source(self) -> SchemaSource:
        return SchemaSource(render(self.schema, annotated=True))

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> AvroDecoder:
        unsized_bytes = self._config is not None and self._config.framing == "confluent"
        return AvroDecoder(self.schema, layout, limits, inferred, unsized_bytes)

    def extended(self, writer: SchemaSource) -> Self:
        ours, theirs = parse_schema(self.source), parse_schema(writer)
        features_of(theirs)  # It holds the writer to the limits, before anything is expanded.
        is_renamed = best_match(ours, [theirs], lenient=False) is not None  # By the writer's own alias.
        is_known = best_match(theirs, branch_types(ours), lenient=False) is not None
        if isinstance(theirs, Record) and not (is_known or is_renamed):
            return self  # The compiler says that it is another type.
        if isinstance(ours, Record) and isinstance(theirs, Record) and share_no_field(ours, theirs):
            raise OtherType(
                f"the message is a {theirs.full_name}, which has no field in common with {ours.full_name}; "
                "set `other_types` to skip such messages, or to keep them as dead letters"
            )
        extend_type(
            ours, theirs, "avro", adds_top_level_types=not (self._config and self._config.other_types)
        )
        source = SchemaSource(render(ours, annotated=True))
        return self if source == self.source else type(self)(parse_schema(source), self._config)

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> Self:
        ours = parse_schema(self.source)
        return type(self)(ours, self._config) if allow_nulls(ours, existing, wanted) else self

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """New fields take their defaults. What is nullable and has none, a new branch included, is null."""
        defaults = {each.name: null_default(each) for each in null_in_older_rows(self.features, existing)}
        added = new_fields(Node(self.schema), existing)
        fields = [(field, node) for field, node in added if encode_default(field) is not None]
        layout = Layout(FeatureSet(feature for _, node in fields for feature in node.features()))
        decoder = self.decoder(layout, Limits(), inferred=False)
        row = next(decoder.decode(Bodies.join([b""]), [decoder.compiler().defaults(fields)]).batch.rows(), {})
        return defaults | {name: default_to_json(value) for name, value in row.items()}


class AvroFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> AvroReader | None:
        if not self._config.schema_paths:
            return None
        files = read_schema_files(self._config.schema_paths)
        return AvroReader(reader_file(files, self._config.message_type).schema, self._config)

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> AvroReader:
        assert writer is not None, "the config demands `schema` where the framing names none"
        schema, wanted = parse_schema(writer), self._config.message_type
        if wanted and self._config.other_types:
            schema = _named_branch(schema, wanted)
        return AvroReader(schema, self._config)

    def reader(self, text: str) -> AvroReader:
        return AvroReader(parse_schema(SchemaSource(text)), self._config)


def _named_branch(schema: Type, name: str) -> Type:
    for branch in branch_types(schema):
        if isinstance(branch, Named) and name in (branch.full_name, branch.short_name):
            return branch
    raise OtherType(f"the message is written as {describe(schema)}, and `message_type` is {name}")
