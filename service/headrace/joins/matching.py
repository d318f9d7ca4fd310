"""Finds each row's match in another dataset, with DuckDB. Only keys, times and places go through it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.config.join import LabelConfig, LookupConfig
from headrace.features.feature import FeatureSet
from headrace.features.from_arrow import in_one_piece
from headrace.features.row_time import MS_PER_SECOND
from headrace.joins.inputs import END_OF_TIME_MS, InputDataset, Span
from headrace.joins.pieces import Pieces, key_name
from headrace.joins.schema import NO_MATCH, Matches
from headrace.kernels.jit import Ints
from headrace.steps.engine import Connection

# Pairing each row with all of its key's others is several times quicker than an ASOF join. But for a busy key
# it would take time in the square of their number, so those keys go the other way.
_MOST_PAIRED = 8
_CANDIDATES = f"""
    WITH candidates AS MATERIALIZED (
        FROM (FROM others WHERE time BETWEEN {{first_ms}} AND {{last_ms}}) SEMI JOIN rows USING ({{keys}})
    ), busy_keys AS MATERIALIZED (
        SELECT {{keys}} FROM candidates GROUP BY ALL HAVING count(*) > {_MOST_PAIRED}
    ), quiet AS (
        FROM candidates ANTI JOIN busy_keys USING ({{keys}})
    ), busy AS (
        FROM candidates SEMI JOIN busy_keys USING ({{keys}})
    ), busy_rows AS (
        FROM rows SEMI JOIN busy_keys USING ({{keys}})
    )
"""
# A busy key's labels are numbered, so that a row needs only the two at the ends of its window.
_LABELS = """
    , moments AS MATERIALIZED (
        SELECT {keys}, time, min(place) AS place, min(number) AS first_number, max(number) AS last_number
        FROM (SELECT *, row_number() OVER (PARTITION BY {keys} ORDER BY time) AS number FROM busy)
        GROUP BY ALL
    )
    SELECT own.place, arg_min(earliest.place, (earliest.time, earliest.place)), count(*)
    FROM rows AS own JOIN quiet AS earliest
        ON {same_as_earliest} AND earliest.time >= own.time AND earliest.time <= own.time + {within_ms}
    GROUP BY own.place
    UNION ALL
    SELECT own.place, earliest.place, latest.last_number - earliest.first_number + 1
    FROM (SELECT *, time + {within_ms} AS closes FROM busy_rows) AS own
    ASOF JOIN moments AS earliest ON {same_as_earliest} AND own.time <= earliest.time
    ASOF JOIN moments AS latest ON {same_as_latest} AND own.closes >= latest.time
    WHERE earliest.time <= own.closes
"""
_LOOKUP = """
    , moments AS (
        SELECT {keys}, time, max(place) AS place FROM busy GROUP BY ALL
    )
    SELECT own.place, arg_max(latest.place, (latest.time, latest.place)), 1::BIGINT
    FROM rows AS own JOIN quiet AS latest ON {same_as_latest} AND own.time >= latest.time
    GROUP BY own.place
    UNION ALL
    SELECT own.place, latest.place, 1
    FROM busy_rows AS own ASOF JOIN moments AS latest ON {same_as_latest} AND own.time >= latest.time
"""

logger = logging.getLogger(__name__)


def prepare(connection: Connection) -> None:
    """DuckDB cannot know the size of Arrow rows, and would plan for a handful."""
    connection.execute("PRAGMA disable_optimizer; SET asof_loop_join_threshold = 0")


class Found(NamedTuple):
    matches: Matches
    lacking: list[Span]
    """The time of the shards that were needed, and have expired or have no times."""


class _Stream:
    """DuckDB may ask for a stream more than once."""

    def __init__(self, schema: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._schema, self._batches = schema, batches

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()


class Matcher:
    """For one label or lookup of a join, and one version of its features."""

    def __init__(
        self, source: InputDataset, config: LabelConfig | LookupConfig, wanted: FeatureSet, folder: Path
    ) -> None:
        self._source, self._key_count = source, len(config.key)
        self._made_for = source.dataset.position.features_version, wanted
        self._pieces = Pieces(source, list(config.key.values()), wanted, folder)
        self._expired: set[str] = set()
        self.within_ms = within_ms(config) if isinstance(config, LabelConfig) else None

    def close(self) -> None:
        self._pieces.close()

    def is_current(self, wanted: FeatureSet) -> bool:
        return self._made_for == (self._source.dataset.position.features_version, wanted)

    def find(self, connection: Connection, rows: Any, ascending_ms: Ints) -> Found:
        """`rows` is a table of keys, times and places. `ascending_ms` has its known times."""
        self._pieces.make_room()
        source, usable, lacking = self._source, [], []
        for index in self._needed(source.spans, ascending_ms):
            if self._is_usable(index):
                usable.append(source.shards[index])
            else:
                lacking.append(Span(*source.spans[index].tolist()))
        pieces = self._pieces.of(sorted(usable, key=lambda each: (each.partition, each.seq, each.path)))
        pieces = [pieces[index] for index in self._needed([each.span for each in pieces], ascending_ms)]
        row_places = places = counts = np.empty(0, np.int64)
        if pieces:
            others = _Stream(self._pieces.schema, lambda: self._pieces.keys(pieces))
            row_places, places, counts = self._query(connection, rows, others, ascending_ms)
        distinct, inverse = np.unique(places, return_inverse=True)
        matches = Matches(
            self._pieces.rows(pieces, distinct), np.full(len(rows), NO_MATCH), np.zeros(len(rows), np.int64)
        )
        matches.rows[row_places], matches.counts[row_places] = inverse, counts
        return Found(matches, lacking)

    def _needed(self, spans: Sequence[Span] | Ints, ascending_ms: Ints) -> Ints:
        """The spans that some row can match in. One stray row does not bring in all the time between."""
        firsts_ms, lasts_ms = np.reshape(np.asarray(spans, np.int64), (-1, len(Span._fields))).T
        if self.within_ms is None:
            lasts_ms = np.where(firsts_ms > lasts_ms, lasts_ms, END_OF_TIME_MS)
        begun = ascending_ms.searchsorted(firsts_ms - (self.within_ms or 0))
        return np.flatnonzero(begun < ascending_ms.searchsorted(lasts_ms, side="right"))

    def _is_usable(self, index: int) -> bool:
        source, shard = self._source, self._source.shards[index]
        if self._pieces.has(shard):
            return True
        if shard.path not in self._expired and not (source.has_times(shard) and source.dataset.has(shard)):
            if not self._expired:
                logger.warning("%s: joins pass over shards that have expired or store no times", source.name)
            self._expired.add(shard.path)
        return shard.path not in self._expired

    def _query(self, connection: Connection, rows: Any, others: _Stream, ascending_ms: Ints) -> list[Ints]:
        keys = [key_name(index) for index in range(self._key_count)]
        sql = (_CANDIDATES + (_LOOKUP if self.within_ms is None else _LABELS)).format(
            keys=", ".join(keys),
            first_ms=0 if self.within_ms is None else ascending_ms[0],
            last_ms=ascending_ms[-1] + (self.within_ms or 0),
            within_ms=self.within_ms,
            same_as_earliest=" AND ".join(f"own.{key} = earliest.{key}" for key in keys),
            same_as_latest=" AND ".join(f"own.{key} = latest.{key}" for key in keys),
        )
        connection.register("rows", _Stream(rows.schema, lambda: iter(rows.to_batches())))
        connection.register("others", others)
        try:
            columns = map(in_one_piece, connection.sql(sql).to_arrow_table().columns)
            return [np.frombuffer(each.buffers()[1] or b"", np.int64, len(each)) for each in columns]
        finally:
            connection.unregister("rows").unregister("others")


def within_ms(label: LabelConfig) -> int:
    return round(label.within_seconds * MS_PER_SECOND)
