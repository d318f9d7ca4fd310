"""Gives a reader's batches as Arrow."""

from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.decode.formats import typed_features
from headrace.errors import HeadraceError
from headrace.features.arrow import ArrowConverter, column_type
from headrace.frameworks.numpy import row_weights
from headrace.readers.batcher import BatchSlices
from headrace.readers.encoding import EncodedLayout, as_numbers
from headrace.readers.reader import Reader


def record_batch_reader(reader: Reader) -> Any:
    """A `pyarrow.RecordBatchReader` of the next epoch."""
    selection = reader.selection
    label, vocabulary, weight = selection.label, selection.vocabulary, selection.weight
    numbered = label.name if label and vocabulary else None
    selected = set(selection.names) - ({weight.name} if weight else set())
    encoded = EncodedLayout(typed_features(reader.schema).subset(selected), selection.encoders)
    # Words are looked up as the bytes that they are, without escapes.
    features = [
        each.with_logical_type(None) if each.name == numbered else each
        for each in encoded.layout.features
        if each.name in selected
    ]
    converter = ArrowConverter(features, "to_arrow", kept=[label.name] if label else [])
    schema = converter.schema
    if label and vocabulary:
        index = schema.get_field_index(label.name)
        schema = schema.set(index, pa.field(label.name, column_type(as_numbers(label))))
        words, ids = pa.array(vocabulary, pa.binary()), pa.array(vocabulary.values(), pa.int64())
    if weight:
        schema = schema.append(pa.field(weight.name, pa.float32()))

    def convert(slices: BatchSlices) -> list[Any]:
        first, bounds = int(slices.bounds[0]), slices.bounds.tolist()
        rows = converter.convert(encoded.convert(slices.batch))
        if weight:
            rows = rows.append_column(schema.field(-1), pa.array(row_weights(slices.batch, weight)))
        rows = rows.slice(first, bounds[-1] - first)
        if numbered:
            rows = rows.set_column(index, schema.field(index), _numbered(rows.column(index), words, ids))
        return [rows.slice(start - first, end - start) for start, end in pairwise(bounds)]

    return pa.RecordBatchReader.from_batches(schema, reader.batches(convert))


def _numbered(labels: Any, words: Any, ids: Any) -> Any:
    if isinstance(labels, pa.ListArray):
        offsets = pc.subtract(labels.offsets, labels.offsets[0])
        return pa.ListArray.from_arrays(
            offsets, _numbered(labels.flatten(), words, ids), mask=labels.is_null()
        )
    places = pc.index_in(labels, words)
    if places.null_count > labels.null_count:
        unknown = labels.filter(places.is_null()).drop_null()[0].as_py()
        raise HeadraceError(f"label_vocabulary lacks the label {unknown!r}")
    return ids.take(places)
