"""What became of each message in a stretch of one topic."""

from dataclasses import dataclass

from headrace.errors import Fault
from headrace.features.batch import Batch
from headrace.kernels.jit import Ints
from headrace.messages import Messages


@dataclass
class Decoded:
    """Every message gives rows, or is a fault or a tombstone. A container may also be good and give none."""

    messages: Messages
    batch: Batch
    row_messages: Ints
    """For each row, the index of its message. It never goes down."""
    faults: dict[int, Fault]
    """By message index, in order."""
    tombstones: Ints
    """Message indexes, in order."""
    message_bytes: Ints
    """The size of each message's value."""
    schema_ids: list[str]
    """The writer schemas in this stretch: a registry id, a GUID or a fingerprint."""
    message_schemas: Ints
    """For each good message, its index into `schema_ids`."""
