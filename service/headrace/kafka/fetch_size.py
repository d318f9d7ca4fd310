"""Sizes a consumer's fetches by the memory that they can take.

librdkafka decompresses a whole fetch at once, and only then looks at the limits of its queue, so a fetch of
500 kB can become 2 GB. It does not say how large a batch was on the wire. So fetches stay small until each
partition has given some messages, and compressing those shows how far a fetch could expand.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import cramjam

from headrace.kafka.consumer import BatchConsumer
from headrace.kafka.properties import largest_fetch_bytes, smallest_fetch_bytes
from headrace.messages import Messages

_EXPANDED_FETCH_BYTES = 16 * 2**20
_GROWTH_PER_POLL = 4
_SAMPLE_BYTES = 64 * 2**10
_BYTES_BETWEEN_SAMPLES = 16 * 2**20
_COMPRESSED_RECORD_BYTES = 3  # What is left of a record's length, offset and time.
_FASTEST_LEVEL = 1


@dataclass
class _Sample:
    expansion: float
    messages: int
    message_bytes: int
    bytes_since: int = 0


class FetchSize:
    """For the thread that polls the consumer, while it is open. A partition is named by any key."""

    def __init__(self, consumer: BatchConsumer, properties: Mapping[str, str]) -> None:
        self._consumer = consumer
        self._smallest, self._largest = smallest_fetch_bytes(properties), largest_fetch_bytes(properties)
        self._samples: dict[Hashable, _Sample] = {}
        self._unseen: set[Hashable] = set()
        self._expansion: float | None = 1
        """The largest of the samples', or None after they have changed."""
        self.size_bytes = 0
        self._resize(self._smallest)

    def expect(self, partitions: Iterable[Hashable]) -> None:
        """Call before they are fetched."""
        self._unseen.update(each for each in partitions if each not in self._samples)
        if self._unseen:
            self._resize(self._smallest)

    def dismiss(self, partitions: Iterable[Hashable]) -> None:
        """They are paused or at their end, so no sample is to be waited for."""
        self._unseen.difference_update(partitions)

    def note(self, runs: Iterable[tuple[Hashable, Messages]]) -> None:
        """Take a poll's messages, in runs of one partition."""
        for partition, messages in runs:
            self._sample(partition, messages)
        if self._expansion is None:
            self._expansion = max(sample.expansion for sample in self._samples.values())
        if not self._unseen:
            self._resize(
                min(self.size_bytes * _GROWTH_PER_POLL, int(_EXPANDED_FETCH_BYTES / self._expansion))
            )

    def _sample(self, partition: Hashable, messages: Messages) -> None:
        """Compress again after many bytes, or when there is twice as much to go by."""
        held_bytes, last = messages.memory_bytes, self._samples.get(partition)
        message_bytes = held_bytes // len(messages)
        count = min(len(messages), 2 + _SAMPLE_BYTES // message_bytes)
        if last and last.bytes_since < _BYTES_BETWEEN_SAMPLES:
            last.bytes_since += held_bytes
            if count < 2 * last.messages and message_bytes < 2 * last.message_bytes:
                return
        # One ordinary sample does not show that the compressible ones are over.
        expansion = max(_expansion(messages[:count]), last.expansion / 2 if last else 1)
        self._samples[partition], self._expansion = _Sample(expansion, count, message_bytes), None
        self._unseen.discard(partition)

    def _resize(self, size_bytes: int) -> None:
        size_bytes = min(max(size_bytes, self._smallest), self._largest)
        if size_bytes != self.size_bytes:
            self._consumer.set_fetch_max_bytes(size_bytes)
            self.size_bytes = size_bytes


def _expansion(messages: Messages) -> float:
    compressed_bytes = len(cramjam.zstd.compress(messages.compact().data, _FASTEST_LEVEL))
    return messages.memory_bytes / (compressed_bytes + _COMPRESSED_RECORD_BYTES * len(messages))
