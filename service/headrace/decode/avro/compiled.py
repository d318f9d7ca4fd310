"""The public API for decoding Avro without Kafka. It needs no TensorFlow."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from headrace.config import Limits
from headrace.decode.avro.format import AvroReader
from headrace.decode.avro.schema import parse_schema
from headrace.decode.format import Bodies, SchemaSource
from headrace.errors import ConfigError, Fault, HeadraceError, Reason
from headrace.features.batch import Batch, Column, Layout
from headrace.features.gather import gather
from headrace.kernels.jit import Ints
from headrace.text import byte_size

Schema = str | bytes | Mapping[str, Any] | Sequence[Any]

# A one-byte null can stand for a wide record, so valid input may grow this much, and no more.
_MAX_EXPANSION = 1024
_RECENT_SCHEMAS = 64


class _DecodedFields(NamedTuple):
    columns: dict[str, Column]
    """For each feature, its `values` and `row_splits`, with a row for each good message."""
    indexes: Ints
    """For each row, the index of its message."""
    errors: dict[int, str]
    """For each bad message, by its index, why it is bad."""


class DecodedColumns(_DecodedFields):
    """What `CompiledSchema.decode` returns: the named tuple `(columns, indexes, errors)`."""

    # These are beside the tuple, so that it still unpacks into three.
    _layout: Layout | None = None
    _batch: Batch | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The batch would double a pickle's size, and the columns can give it back."""
        return {"_layout": self._layout, "_batch": None if self.columns else self._batch}

    def to_arrow(self) -> Any:
        """Give the good messages as Arrow, to DuckDB, Polars or pandas.

        Returns:
            A `pyarrow.RecordBatch` with a column for each feature. It has nulls in place of masks, lists
            for arrays, and text, booleans and times under their own types.

        Raises:
            HeadraceError: The tuple did not come from `decode`, or an earlier release pickled it.
        """
        if self._layout is None:
            raise HeadraceError("to_arrow: these columns do not know their schema. Decode the messages again")
        if (batch := self._batch) is None:
            columns = {name: self.columns[name] for name in self._layout.features.names}
            batch = Batch.from_columns(self._layout, len(self.indexes), columns)
        return _arrow_converter(self._layout).convert(batch)


@lru_cache(_RECENT_SCHEMAS)
def _arrow_converter(layout: Layout) -> Any:
    from headrace.features.arrow import ArrowConverter  # pyarrow is loaded only where it is used.

    return ArrowConverter(layout.features, "to_arrow")


class CompiledSchema:
    """An Avro writer schema, resolved against a reader schema and ready to decode messages.

    Make one with `decode_avro_init`. It can be shared between threads, pickled, and passed to `decode_avro`.

    Args:
        writer: The schema that the messages were written with, and the schemas that it refers to.
        reader: The schema that gives the features, or None to use the writer's.

    Raises:
        SchemaError: A schema is invalid or past a limit, or the reader cannot read the writer.
    """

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

    def decode(self, messages: Iterable[bytes], *, columns: bool = True) -> DecodedColumns:
        """Decode messages into NumPy columns. A bad message gives an error in the result, and no row.

        Args:
            messages: The messages, each the bytes of one value in binary Avro. They must have no framing,
                so take off any prefix such as Confluent's first five bytes.
            columns: False leaves the result's `columns` empty. That is quicker if you only call `to_arrow()`,
                since no text has to become a Python object.

        Returns:
            A named tuple of three parts. `columns` maps each feature's name to its `values` and `row_splits`,
            with a row for each good message. `indexes` gives each row's index in `messages`. `errors` maps
            the index of each bad message to the reason. Its `to_arrow()` gives the rows as Arrow.

        Raises:
            ConfigError: `messages` is a single message, or holds something that is not bytes.
        """
        if isinstance(messages, bytes | str):
            raise ConfigError("decode takes a list of messages; put a single one in a list")
        values = list(messages)
        try:
            batch, faults = self._decode(values)
        except TypeError:  # Quicker than looking through every batch for one.
            index, value = next(each for each in enumerate(values) if not isinstance(each[1], bytes))
            raise ConfigError(f"the message at index {index} is {type(value).__name__}, not bytes") from None
        indexes = np.delete(np.arange(len(values)), list(faults)) if faults else np.arange(len(values))
        errors = {index: str(faults[index]) for index in sorted(faults)}
        decoded = DecodedColumns(batch.columns() if columns else {}, indexes, errors)
        decoded._layout, decoded._batch = self._layout, batch
        return decoded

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
            rows = self._decoder.decode(bodies.after(done) if done else bodies, [self._plan])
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
    """Compile an Avro schema once, to decode any number of messages.

    Each schema is JSON text, as `str` or `bytes`, or its parsed form, such as a dict.

    Args:
        writer: The schema that the messages were written with.
        reader_schema: The schema that gives the features. The writer's is resolved against it by Avro's
            rules, so fields can be added, dropped, renamed and promoted. The default is the writer's.
        references: Schemas that define the named types that either schema uses, in any order.

    Returns:
        A `CompiledSchema`. Call its `decode` for NumPy columns, or pass it to `decode_avro` for tensors.

    Raises:
        SchemaError: A schema is invalid or past a limit, or the reader cannot read the writer.
    """
    named = tuple(("", schema_text(reference)) for reference in references)
    reader = None if reader_schema is None else SchemaSource(schema_text(reader_schema), named)
    return CompiledSchema(SchemaSource(schema_text(writer), named), reader)


def schema_text(schema: Schema) -> str:
    if isinstance(schema, bytes):
        return schema.decode("utf-8-sig", "replace")
    return schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema)
