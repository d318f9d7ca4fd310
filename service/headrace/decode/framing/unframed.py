"""What every framing gives back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.decode.format import SKIP, Bodies
from headrace.errors import Fault


class WriterKey(NamedTuple):
    """What a message says of its writer's schema."""

    kind: Literal["id", "guid", "global-id", "fingerprint", "inline", "configured"]
    value: int | bytes = 0
    message_indexes: tuple[int, ...] = ()


@dataclass
class Unframed:
    """`bodies.plans` indexes the keys. It may cover only the first messages, where they expand greatly."""

    bodies: Bodies
    faults: dict[int, Fault]
    keys: dict[WriterKey, int] = field(default_factory=dict)

    def index_of(self, key: WriterKey) -> int:
        return self.keys.setdefault(key, len(self.keys))

    def reject(self, message: int, fault: Fault) -> None:
        self.bodies.plans[message] = SKIP
        self.faults[message] = fault
