"""What the compiler gives the kernel."""

from dataclasses import dataclass

from headrace.kernels.jit import Ints

# A plan has a row for each field at each place. FIRST up to LAST are the rows of a message's fields or of an
# enum's symbols, sorted by NUMBER, and a message's defaults follow its fields up to LAST_DEFAULT. In the row
# of a symbol or a default they are text in the constants; a default that is a number is held in NUMBER.
NUMBER, OP, WIRE_TYPE, SLOT, MASK_SLOT, LEVEL, ONEOF, ROLE, PARENT, FIRST, LAST, LAST_DEFAULT = range(12)
PLAN_COLUMNS = 12
ROOT = 0
NONE = -1

BOOL, INT32, UINT32, SINT32, INT64, UINT64, SINT64, FLOAT, DOUBLE = range(9)
OPEN_ENUM, CLOSED_ENUM, TEXT, CAPTURE, MESSAGE = range(9, 14)
FIELD, MAP_ENTRY, MAP_KEY = range(3)


@dataclass(frozen=True)
class ProtobufPlan:
    code: Ints
    constants: bytes
    names: dict[int, str]
    """The field that each row of the code is about."""
    dropped_fields: tuple[str, ...]
