"""Where in Kafka a dataset's shards end, which a snapshot records so that a live reader can go on."""

from typing import Annotated, Any, Self

import msgspec

from headrace.shards.dataset import Dataset
from headrace.sink import EpochSpans


class PartitionEnd(msgspec.Struct, frozen=True, omit_defaults=True):
    offset: Annotated[int, msgspec.Meta(ge=0)]
    leader_epochs: EpochSpans = ()
    chunks: dict[str, Any] | None = None


class TopicEnd(msgspec.Struct, frozen=True):
    topic: str
    topic_id: str | None
    partitions: dict[int, PartitionEnd]
    """One that is not here goes on from its earliest offset."""

    @classmethod
    def of(cls, stored: Dataset) -> Self:
        """The offsets at which the service itself would go on."""
        start, entries = stored.versions[stored.position.features_version].start, stored.last_entries()
        ends = {each: PartitionEnd(offset) for each, offset in start.offsets.items() if offset >= 0}
        for entry in entries:
            if entry.start_version in (None, start.version) and entry.next_offset >= 0:
                ends[entry.partition] = PartitionEnd(entry.next_offset, entry.leader_epochs, entry.chunks)
        return cls(stored.topic, next((each.topic_id for each in entries if each.topic_id), None), ends)

    def to_json(self) -> Any:
        return msgspec.to_builtins(self, str_keys=True)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Raises ValueError."""
        try:
            return msgspec.convert(stored, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise ValueError(error) from None
