"""Encodes a Parquet file a row group at a time, and holds only its footer in between.

An open `pyarrow.parquet.ParquetWriter` keeps megabytes of buffers, which is too much for each open shard.
So each row group gets a writer of its own, and their footers are joined.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.config import Compression
from headrace.config.values import MIB
from headrace.features.feature import DType, Feature
from headrace.shards.parquet.checksums import Checksummer, footer_bytes

_MAGIC_BYTES = len(b"PAR1")
_FILLER = memoryview(bytes(MIB))


def writer_options(columns: Sequence[Feature], compression: Compression) -> dict[str, Any]:
    """Dictionaries of numbers cost more time than they save space. Queries mostly skip by ids and times."""
    paths = {each.name + ".list.element" * len(each.levels): each for each in columns}
    return {
        "compression": compression,
        "use_dictionary": [path for path, each in paths.items() if each.dtype == DType.BYTES],
        "write_statistics": [
            path for path, each in paths.items() if each.dtype == DType.INT64 and not each.levels
        ],
    }


class FileEncoder:
    def __init__(self) -> None:
        self._checksummer = Checksummer()
        self._metadata: Any = None
        self._size = 0

    def row_groups(self, table: Any, rows_each: int, options: dict[str, Any]) -> memoryview:
        """The file's next bytes."""
        pieces = _Pieces()
        sink = pa.PythonFile(pieces, mode="w")
        with pq.ParquetWriter(sink, table.schema, **options) as writer:
            if self._size:
                _skip(sink, self._size - _MAGIC_BYTES)
                pieces.clear()
            writer.write_table(table, row_group_size=rows_each)
        encoded = b"".join(pieces)
        data = memoryview(encoded)[: -footer_bytes(encoded)]
        metadata = pq.read_metadata(pa.BufferReader(encoded[len(data) :]))
        if self._metadata is None:
            self._metadata = metadata
        else:
            self._metadata.append_row_groups(metadata)
        self._checksummer.add(data)
        self._size += len(data)
        return data

    def footer(self) -> bytes:
        """The file's last bytes."""
        sink = pa.BufferOutputStream()
        self._metadata.write_metadata_file(sink)
        return self._checksummer.finish(sink.getvalue().to_pybytes()[_MAGIC_BYTES:])


class _Pieces(list[bytes]):
    """The file that pyarrow writes to."""

    closed = False
    write = list[bytes].append


def _skip(sink: Any, size_bytes: int) -> None:
    """A footer gives positions in the whole file, and a writer finds its own by counting what was written."""
    for start in range(0, size_bytes, len(_FILLER)):
        sink.write(_FILLER[: size_bytes - start])
