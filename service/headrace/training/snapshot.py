"""Pins a growing dataset. It needs no TensorFlow."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from headrace.shards.dataset import Dataset, LogPosition
from headrace.shards.stores.location import Location
from headrace.training import versioned

StoreOptions = Mapping[str, str] | None

_KIND, _VERSION = "snapshot", 1


def snapshot(dataset: Location, *, options: StoreOptions = None) -> str:
    """A line of text that stands for all that is committed now, for `shard_dataset(snapshot=, since=)`."""
    view = Dataset(dataset, options)
    shards = view.shards()
    expired = len(shards) - len(view.kept(shards))
    return versioned.dump(_KIND, _VERSION, {"log": view.position.to_json(), "expired_shards": expired})


class Snapshot(NamedTuple):
    log: LogPosition
    expired_shards: int
    """How many were gone already. Any more, and the snapshot cannot be read as it was."""

    @classmethod
    def from_text(cls, text: str, option: str) -> Self:
        with versioned.parsed(_KIND, _VERSION, text, option) as fields:
            return cls(LogPosition.from_json(fields["log"]), int(fields["expired_shards"]))
