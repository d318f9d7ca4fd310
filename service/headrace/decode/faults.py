"""Faults that several formats find."""

from headrace.config import Limits
from headrace.errors import Fault, Reason
from headrace.features.places import MAX_NESTING
from headrace.kernels import varint, wire
from headrace.text import byte_size

_WIRE_FAULTS = {
    varint.CUT_SHORT: (Reason.TRUNCATED, "the bytes end inside {}"),
    varint.TOO_LONG: (Reason.MALFORMED, "{} has a number of more than 64 bits"),
    wire.BAD_TAG: (Reason.MALFORMED, "{} has a tag that is not valid Protobuf"),
    wire.GROUPS_TOO_DEEP: (Reason.OVER_LIMIT, f"{{}} has groups nested past the limit of {MAX_NESTING}"),
}


def wire_fault(status: int, field: str) -> Fault:
    """The status is the negative position that a read of Protobuf's wire format gave."""
    reason, detail = _WIRE_FAULTS[status]
    return Fault(reason, detail.format(field))


def too_large(limits: Limits) -> Fault:
    limit = byte_size(limits.decoded_size)
    return Fault(Reason.OVER_LIMIT, f"it decodes to more than limits.decoded_size, {limit}")
