"""What an assembler must remember across a restart. The pieces themselves are read again from Kafka."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from headrace.errors import HeadraceError

_VERSION = 1


class Opening(NamedTuple):
    """Where a group's first piece is, and when its latest was seen and stamped."""

    fingerprint: str
    offset: int
    seen_at_ms: int
    timestamp_ms: int


@dataclass(frozen=True)
class ChunkState:
    """Both lists run from oldest to newest. Completed groups are kept in order to recognise repeats."""

    open: tuple[Opening, ...] = ()
    completed: tuple[str, ...] = ()

    @property
    def replay_from(self) -> int | None:
        return self.open[0].offset if self.open else None

    def surviving(self, offsets: range) -> Self:
        """The state once only these of the offsets that were read are left in Kafka."""
        moved = (each._replace(offset=max(each.offset, offsets.start)) for each in self.open)
        return replace(self, open=tuple(each for each in moved if each.offset in offsets))

    def to_json(self) -> dict[str, Any] | None:
        if not (self.open or self.completed):
            return None
        openings = [opening._asdict() for opening in self.open]
        return {"version": _VERSION, "open": openings, "completed": list(self.completed)}

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> Self:
        if stored is None:
            return cls()
        if stored["version"] > _VERSION:
            raise HeadraceError(
                f"the chunk state has version {stored['version']}, which needs a newer Headrace"
            )
        return cls(tuple(Opening(**opening) for opening in stored["open"]), tuple(stored["completed"]))
