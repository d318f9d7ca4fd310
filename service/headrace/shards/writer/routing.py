"""Which shard each row belongs in: by its split, and by the day or hour of its time."""

import weakref
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.config import RowSettings
from headrace.features.batch import Decoded
from headrace.features.feature import FeatureSet
from headrace.features.row_time import DAY_MS, HOUR_MS, MS_PER_SECOND, is_believable
from headrace.features.splits import Splitter
from headrace.kernels.jit import Ints

_PERIOD_MS = {"day": DAY_MS, "hour": HOUR_MS}
_FOLDER_PATTERNS = {"none": {}, "day": {"date": "%Y-%m-%d"}, "hour": {"date": "%Y-%m-%d", "hour": "%H"}}

_NO_PERIOD = 0
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"  # Spark, Arrow and the like read it as null.


class Destination(NamedTuple):
    split: str | None
    folders: list[str]


class Router:
    """A route is a number that stands for one period and one split."""

    def __init__(self, config: RowSettings, features: FeatureSet) -> None:
        self._folders = config.folders
        self._splitter = Splitter(config.splits, features) if config.splits else None
        self._splits: list[str | None] = [*self._splitter.names] if self._splitter else [None]
        self._last: tuple[weakref.ref[Decoded], Ints] | None = None

    def groups(self, decoded: Decoded, rows: range) -> dict[int, Ints]:
        """The rows of each route, in order."""
        if self._splitter is None and self._folders == "none":
            return {0: np.arange(rows.start, rows.stop)}
        routes = self._routes(decoded)[rows.start : rows.stop]
        order = np.argsort(routes, kind="stable")
        routes, members = routes[order], order + rows.start
        edges = [0, *(np.flatnonzero(routes[1:] != routes[:-1]) + 1).tolist(), len(routes)]
        return {int(routes[start]): members[start:stop] for start, stop in pairwise(edges) if stop}

    def period(self, route: int) -> int:
        return route // len(self._splits)

    def destination(self, route: int) -> Destination:
        split, period = self._splits[route % len(self._splits)], self.period(route)
        start = datetime.fromtimestamp(period * _PERIOD_MS.get(self._folders, 0) // MS_PER_SECOND, UTC)
        dated = [
            f"{key}={_NULL_FOLDER if period == _NO_PERIOD else start.strftime(pattern)}"
            for key, pattern in _FOLDER_PATTERNS[self._folders].items()
        ]
        return Destination(split, [split, *dated] if split else dated)

    def _routes(self, decoded: Decoded) -> Ints:
        """Kept, since a batch is written in several calls where it holds several partitions or ranges."""
        if self._last is None or self._last[0]() is not decoded:
            routes = np.zeros(len(decoded.batch), np.int64)
            if self._splitter:
                routes += self._splitter.assign(decoded)
            if self._folders != "none":
                times_ms = decoded.times_ms()
                periods = times_ms // _PERIOD_MS[self._folders]
                routes += np.where(is_believable(times_ms), periods, _NO_PERIOD) * len(self._splits)
            self._last = weakref.ref(decoded), routes
        return self._last[1]
