"""The compiled schema as a public handle. It needs no TensorFlow."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.config import Limits
from headrace.decode.avro.format import AvroReader
from headrace.decode.avro.parse import parse_schema
from headrace.decode.format import Bodies, SchemaSource
from headrace.errors import ConfigError, Fault, Reason
from headrace.features.batch import Batch, Column
from headrace.features.gather import gather
from headrace.features.layout import Layout
from headrace.kernels.jit import Ints
from headrace.text import byte_size

Schema = str | bytes | Mapping[str, Any] | Sequence[Any]

# A one-byte null can stand for a wide record, so honest input may grow this much, and no more.
_MAX_EXPANSION = 1024


class DecodedColumns(NamedTuple):
    columns: dict[str, Column]
    """For each feature, its `values` and `row_splits`, with a row for each good message."""
    indexes: Ints
    """For each row, the index of its message."""
    errors: dict[int, str]
    """For each bad message, by its index, why it is bad."""


class CompiledSchema:
    """A writer schema resolved against a reader schema. It can be shared between threads, and pickled."""

    def __init__(self, writer: SchemaSource, reader: SchemaSource | None) -> None:
        self._sources = writer, reader
        self._limits = Limits()
        avro = AvroReader(parse_schema(reader or writer))
        self._layout = Layout(avro.features)
        self._decoder = avro.decoder(self._layout, self._limits, inferred=False)
        self._plan = self._decoder.compile(writer if reader else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._sources

    def __repr__(self) -> str:
        return f"<CompiledSchema with {len(self._layout.features)} features>"

    def decode(self, messages: Iterable[bytes]) -> DecodedColumns:
        """Decode bodies that have no framing. A bad one gives an error in the result, and no row."""
        if isinstance(messages, bytes | str):
            raise ConfigError("decode takes a list of messages; put a single one in a list")
        values = list(messages)
        try:
            batch, faults = self._decode(values)
        except TypeError:  # Quicker than looking through every batch for one.
            index, value = next(each for each in enumerate(values) if not isinstance(each[1], bytes))
            raise ConfigError(f"the message at index {index} is {type(value).__name__}, not bytes") from None
        indexes = np.delete(np.arange(len(values)), list(faults)) if faults else np.arange(len(values))
        return DecodedColumns(
            batch.columns(), indexes, {index: str(faults[index]) for index in sorted(faults)}
        )

    def _decode(self, values: list[bytes]) -> tuple[Batch, dict[int, Fault]]:
        bodies = Bodies.join(values)
        faults = bodies.reject_oversized(self._limits)
        allowance = max(self._limits.decoded_size, _MAX_EXPANSION * len(bodies.data))
        batches: list[Batch] = []
        done = 0
        while not batches or done < len(bodies):
            if len(batches) * self._limits.decoded_size >= allowance:
                fault = Fault(Reason.OVER_LIMIT, f"the batch decodes to more than {byte_size(allowance)}")
                faults |= dict.fromkeys(range(done, len(bodies)), fault)
                break
            rows = self._decoder.decode(bodies.after(done), [self._plan])
            faults |= {done + index: fault for index, fault in rows.faults.items()}
            batches.append(rows.batch)
            done += rows.bodies_read
        whole = (
            batches[0] if len(batches) == 1 else gather([(each, np.arange(len(each))) for each in batches])
        )
        return whole, faults


def decode_avro_init(
    writer: Schema, *, reader_schema: Schema | None = None, references: Iterable[Schema] = ()
) -> CompiledSchema:
    """Compile a schema once, to decode any number of messages.

    Each schema is JSON text or its parsed form. `references` define the named types that either one uses.
    """
    named = tuple(("", schema_text(reference)) for reference in references)
    reader = None if reader_schema is None else SchemaSource(schema_text(reader_schema), named)
    return CompiledSchema(SchemaSource(schema_text(writer), named), reader)


def schema_text(schema: Schema) -> str:
    if isinstance(schema, str | bytes):
        return (
            schema.removeprefix("\ufeff")
            if isinstance(schema, str)
            else schema.decode("utf-8-sig", "replace")
        )
    return json.dumps(schema)
