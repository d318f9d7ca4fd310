"""Takes a few messages from both ends of a topic."""

from collections.abc import Mapping

from confluent_kafka import Message

from headrace.chunked.assembler import Assembler
from headrace.config import TopicConfig
from headrace.kafka.cluster import Watermarks
from headrace.kafka.reader import RangeReader
from headrace.messages import Messages

_PARTITIONS = 3
_OFFSETS = 100  # Enough for the pieces of the largest chunked message that the default limits allow.
_PATIENCE_SECONDS = 5


def read_sample(
    properties: Mapping[str, str], topic: str, config: TopicConfig, watermarks: Mapping[int, Watermarks]
) -> Messages:
    """First the oldest messages, which a new dataset meets; then the newest, from today's writers."""
    fullest = sorted(watermarks, key=lambda each: watermarks[each].low - watermarks[each].high)[:_PARTITIONS]
    oldest, newest = {}, {}
    for partition in fullest:
        low, high = watermarks[partition]
        if config.start == "earliest":
            # A short partition is read in one piece, so that no chunked message falls between the two.
            oldest[partition] = (low, high if high - low <= 2 * _OFFSETS else low + _OFFSETS)
            low = oldest[partition][1]
        newest[partition] = (max(low, high - _OFFSETS), high)
    return Messages([*_read(properties, topic, config, oldest), *_read(properties, topic, config, newest)])


def _read(
    properties: Mapping[str, str], topic: str, config: TopicConfig, ranges: dict[int, tuple[int, int]]
) -> list[Message]:
    """Chunked messages are put together. One that the range cuts through is left out."""
    by_partition: dict[int | None, list[Message]] = {partition: [] for partition in ranges}
    with RangeReader(properties, topic, ranges, patience_seconds=_PATIENCE_SECONDS) as reader:
        for batch in reader:
            for message in batch.raw:
                by_partition[message.partition()].append(message)
    return [
        message
        for partition, (start, _) in ranges.items()
        for step in Assembler(config, start).feed(Messages(by_partition[partition]))
        for message in step.messages.raw
    ]
