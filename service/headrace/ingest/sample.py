"""Reads a sample of what a topic holds, without joining a group."""

import math
import time
from collections.abc import Mapping

import numpy as np

from headrace.config import TopicConfig
from headrace.decode.json.sample import SAMPLE_MESSAGES
from headrace.kafka.cluster import Watermarks
from headrace.kafka.reader import RangeReader
from headrace.messages import Messages
from headrace.pipeline.reassembly import Reassembler
from headrace.retry import Clock

_Ranges = dict[int, tuple[int, int]]

_MOST_PARTITIONS = 32
_MOST_BYTES = 64 * 2**20
_OUTAGE_SECONDS = 5
_READING_SECONDS = 20
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 2, 10


def inference_sample(
    properties: Mapping[str, str], topic: str, config: TopicConfig, watermarks: Mapping[int, Watermarks]
) -> Messages:
    """What a new dataset infers from: the oldest messages if it starts with them, and then the newest."""
    oldest, newest = {}, {}
    for partition, count in _shares(watermarks).items():
        low, high = watermarks[partition]
        if config.start == "earliest":
            # A short partition is read in one piece, so that no chunked message falls between the two.
            old = count if count == high - low else count // 2
            oldest[partition], count = (low, low + old), count - old
        newest[partition] = (high - count, high)
    return Messages.concat(read_ranges(properties, topic, config, ranges) for ranges in (oldest, newest))


def oldest_ranges(watermarks: Mapping[int, Watermarks]) -> _Ranges:
    """A sample that stays the same as the topic grows, once each partition has its share."""
    shares = _shares(watermarks).items()
    return {each: (watermarks[each].low, watermarks[each].low + count) for each, count in shares}


def _shares(watermarks: Mapping[int, Watermarks]) -> dict[int, int]:
    """How many offsets to take from each partition. What a short one lacks goes to the others."""
    sizes = [(high - low, each) for each, (low, high) in sorted(watermarks.items()) if high > low]
    sizes = sizes[:_MOST_PARTITIONS]
    shares = {partition: min(size, SAMPLE_MESSAGES // len(sizes)) for size, partition in sizes}
    for size, partition in sizes:
        shares[partition] = min(size, shares[partition] + SAMPLE_MESSAGES - sum(shares.values()))
    return shares


def read_ranges(
    properties: Mapping[str, str],
    topic: str,
    config: TopicConfig,
    ranges: _Ranges,
    outage_seconds: float | None = None,
) -> Messages:
    """By partition. Chunked messages are put together, and one that the range cuts through is left out.

    It gives what it has read within a time limit, unless `outage_seconds` says how long to wait instead.
    """
    if not any(start < stop for start, stop in ranges.values()):
        return Messages.concat([])
    deadline = math.inf if outage_seconds else time.monotonic() + _READING_SECONDS
    polled, size = [], 0
    timeout = outage_seconds or _OUTAGE_SECONDS
    with RangeReader(properties, topic, ranges, timeout_seconds=timeout, skip_expired=True) as reader:
        while size <= _MOST_BYTES and time.monotonic() < deadline and (ready := reader.poll()) is not None:
            polled.append(ready)
            size += ready.value_bytes
    messages = Messages.concat(polled)
    # The limit falls on the same message however the polls divide them.
    messages = messages[: 1 + int(np.searchsorted(np.cumsum(messages.ends - messages.starts), _MOST_BYTES))]
    by_partition = Messages.concat(messages[messages.partitions == partition] for partition in ranges)
    return Messages.concat(each.to_decode for each in Reassembler(config, {}).feed(by_partition))


class SampleWait:
    """A producer that has just started has sent too little to infer from, so this waits a while for more."""

    def __init__(self, clock: Clock, watermarks: Mapping[int, Watermarks]) -> None:
        self._clock, self._size = clock, _size(watermarks)
        self._grew_at, self._deadline = clock.monotonic(), math.inf

    @property
    def quiet_at(self) -> float:
        """A survey from then on that finds no more messages ends the wait."""
        return self._grew_at + _QUIET_SECONDS

    def is_over(self, watermarks: Mapping[int, Watermarks], surveyed_at: float) -> bool:
        """Call it from the first message on."""
        now = self._clock.monotonic()
        self._deadline = min(self._deadline, now + _LONGEST_WAIT_SECONDS)
        if (size := _size(watermarks)) != self._size:
            self._size, self._grew_at = size, now
        is_quiet = size > 0 and surveyed_at >= self.quiet_at
        return size >= SAMPLE_MESSAGES or is_quiet or now >= self._deadline


def _size(watermarks: Mapping[int, Watermarks]) -> int:
    return sum(high - low for low, high in watermarks.values())
