"""A dataset's features with their recent statistics, as JSON for the status page.

They are not part of the status, because only the datasets that someone is looking at are worth the time.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from headrace.features.feature import Feature
from headrace.features.statistics.described import FeatureStatistics
from headrace.features.statistics.recent import RecentStatistics
from headrace.monitor.redact import shortened

# Describing takes the interpreter from the consumer loop, so an answer is kept this many times as long.
_REUSE_PER_CPU_SECOND = 50


class _Answer(NamedTuple):
    body: bytes
    expires_at: float


class FeatureAnswers:
    """Safe from any thread."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._answers = WeakKeyDictionary[RecentStatistics, _Answer]()

    def get(self, recent: RecentStatistics) -> bytes:
        with self._lock:
            if recent not in self._answers or self._clock() >= self._answers[recent].expires_at:
                began = time.thread_time()
                described = _describe_dataset(recent)
                seconds = _REUSE_PER_CPU_SECOND * (time.thread_time() - began)
                body = json.dumps(described | {"refresh_seconds": seconds}, separators=(",", ":"))
                self._answers[recent] = _Answer(body.encode(), self._clock() + seconds)
            return self._answers[recent].body


def _describe_dataset(recent: RecentStatistics) -> dict[str, Any]:
    window = recent.latest()
    return {
        "rows": window.rows,
        "sampled_rows": window.sampled_rows,
        "last_row_at": recent.added_at,
        "features": [
            _describe_feature(feature, window.features.get(feature.name))
            for feature in recent.features
            if not feature.is_mask
        ],
    }


def _describe_feature(feature: Feature, statistics: FeatureStatistics | None) -> dict[str, Any]:
    """Of bytes and text it gives only the lengths."""
    described: dict[str, Any] = {"name": shortened(feature.name), "type": feature.type_text}
    if statistics is None:
        return described
    described |= {"null_ratio": statistics.null_ratio, "always": _always(statistics)}
    if statistics.nans or statistics.infinities:
        described |= {
            "values": statistics.count,
            "nans": statistics.nans,
            "infinities": statistics.infinities,
        }
    numbers = statistics.byte_lengths or statistics
    if numbers.histogram:
        described |= {
            "unit": "bytes" if statistics.byte_lengths else feature.time_unit,
            "mean": numbers.mean,
            "min": numbers.min,
            "max": numbers.max,
            "histogram": numbers.histogram.counts,
        }
    return described


def _always(statistics: FeatureStatistics) -> str | None:
    """What the feature holds, if it never has a value that a model can use."""
    if statistics.null_ratio == 1:
        return "null"
    if not statistics.count:
        return "empty"
    if statistics.nans + statistics.infinities < statistics.count:
        return None
    kinds = {"NaN": statistics.nans, "infinite": statistics.infinities, "null": statistics.nulls}
    return " or ".join(kind for kind, count in kinds.items() if count)
