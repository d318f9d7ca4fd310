"""Dropped fields, for formats that learn of them from messages and not from a writer's schema."""

from collections.abc import Iterable

MAX_DROPPED_KEYS = 100
MAX_KEY_CHARS = 200


class DroppedKeys:
    """A Plan. A producer can invent keys without end, so only the first ones are remembered."""

    def __init__(self, declared: Iterable[str] = ()) -> None:
        self.dropped_fields = dict.fromkeys(declared)
        self._most = len(self.dropped_fields) + MAX_DROPPED_KEYS

    def add(self, name: str) -> None:
        if len(self.dropped_fields) < self._most:
            self.dropped_fields[name[:MAX_KEY_CHARS]] = None
