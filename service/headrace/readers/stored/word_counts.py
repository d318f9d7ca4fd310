"""Counts words exactly, in bounded memory. Importing this module loads DuckDB and pyarrow.

Words are counted a chunk at a time, DuckDB sorts those counts by word, and neighbours are added up. DuckDB's
own GROUP BY would be quicker, but at 50 million words it often runs out of memory where it should spill.
"""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.config.values import MIB
from headrace.errors import HeadraceError
from headrace.features.batch import Batch
from headrace.features.feature import DType, Feature
from headrace.features.strings import copy_spans
from headrace.kernels.jit import Ints, as_bytes
from headrace.steps.engine import Rows, spilling_connection

_SORT_BYTES = 256 * MIB
_CHUNK_BYTES = 8 * MIB
_FETCHED_WORDS = 2**15


class _Counts(NamedTuple):
    words: Any
    """An Arrow array."""
    counts: Ints

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        words, counts = zip(*parts, strict=True)
        return cls(pa.concat_arrays(words), np.concatenate(counts))

    def take(self, indexes: Ints) -> Self:
        return type(self)(self.words.take(indexes), self.counts[indexes])

    def top(self, size: int | None) -> Self:
        """Ties keep their order."""
        return self.take(np.argsort(-self.counts, kind="stable")[:size])


def most_frequent(
    feature: Feature, cells: Iterable[tuple[Batch, Ints]], size: int | None, min_count: int
) -> Iterator[list[Any]]:
    """Yield the words as `bytes` or `int`, a list at a time. `cells` are some of the feature's cells."""
    is_bytes = feature.dtype == DType.BYTES
    word_type = pa.large_binary() if is_bytes else pa.int64()
    words = (_strings(batch.heap, some) if is_bytes else pa.array(some, word_type) for batch, some in cells)
    kept, kept_words = [_Counts(pa.array([], word_type), np.empty(0, np.int64))], 0
    for totals in _totals(_sorted_by_word(_chunk_counts(words), word_type, feature.name)):
        kept.append(totals.take(np.flatnonzero(totals.counts >= min_count)))
        kept_words += len(kept[-1].counts)
        if size is not None and kept_words > 2 * size:
            kept, kept_words = [_Counts.joined(kept).top(size)], size
    kept = [_Counts.joined(kept)]  # The parts are freed before the words are copied again.
    best = kept.pop().top(size).words
    return (best[start : start + _FETCHED_WORDS].to_pylist() for start in range(0, len(best), _FETCHED_WORDS))


def _strings(heap: bytes, spans: Ints) -> Any:
    offsets = np.concatenate([[0], np.cumsum(spans[:, 1])])
    data = np.empty(offsets[-1], np.uint8)
    copy_spans(data, offsets, as_bytes(heap), spans)
    return pa.Array.from_buffers(pa.large_binary(), len(spans), [None, *map(pa.py_buffer, (offsets, data))])


def _chunk_counts(arrays: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield [words, counts]. It spares the sort nearly all of a frequent word's occurrences."""
    chunk, chunk_bytes = [], 0
    for words in chain(arrays, [None]):
        if words:
            chunk.append(words)
            chunk_bytes += words.nbytes
        if chunk and (words is None or chunk_bytes >= _CHUNK_BYTES):
            yield pa.concat_arrays(chunk).value_counts().flatten()
            chunk, chunk_bytes = [], 0


def _sorted_by_word(chunks: Iterable[list[Any]], word_type: Any, name: str) -> Iterator[_Counts]:
    schema = pa.schema([("word", word_type), ("count", pa.int64())])
    failures: list[BaseException] = []

    def record_batches() -> Iterator[Any]:
        try:
            yield from (pa.record_batch(columns, schema) for columns in chunks)
        except (Exception, KeyboardInterrupt) as failure:  # DuckDB would keep only its text.
            failures.append(failure)
            raise

    try:
        with spilling_connection(_SORT_BYTES) as database:
            database.execute("SET arrow_large_buffer_size = true")
            database.register("counts", Rows(pa.RecordBatchReader.from_batches(schema, record_batches())))
            for rows in database.sql("FROM counts ORDER BY word").to_arrow_reader(_FETCHED_WORDS):
                yield _Counts(rows["word"], rows["count"].to_numpy())
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if failures:
            raise failures[0] from None
        cause = str(error).partition("\n")[0]  # The rest advises settings that the caller cannot reach.
        raise HeadraceError(
            f"vocabulary: the words of {name!r} cannot be counted: {cause}. If {tempfile.gettempdir()} is "
            "full, set TMPDIR to a larger folder. If the words are kilobytes long, use hash buckets instead"
        ) from None


def _totals(parts: Iterable[_Counts]) -> Iterator[_Counts]:
    """Each word once. The last word of a part waits, since the next part may go on with it."""
    waiting: list[_Counts] = []
    for part in parts:
        words, counts = _Counts.joined([*waiting, part])
        starts = np.flatnonzero(np.append(True, pc.not_equal(words[1:], words[:-1])))
        words, counts = words.take(starts), np.add.reduceat(counts, starts)
        yield _Counts(words[:-1], counts[:-1])
        waiting = [_Counts(words[-1:], counts[-1:])]
    yield from waiting
