"""Reads the few Avro values that framings are made of."""

from headrace.errors import Fault, Reason
from headrace.kernels.varint import BITS_PER_BYTE, MAX_VARINT_BYTES, MORE, PAYLOAD


class Cursor:
    def __init__(self, data: bytes, what: str) -> None:
        self._data, self._what, self._pos = data, what, 0

    @property
    def at_end(self) -> bool:
        return self._pos == len(self._data)

    def take(self, size: int) -> bytes:
        if size < 0:
            raise Fault(Reason.MALFORMED, f"{self._what} has a negative length")
        if size > len(self._data) - self._pos:
            raise Fault(Reason.TRUNCATED, f"the message ends inside {self._what}")
        self._pos += size
        return self._data[self._pos - size : self._pos]

    def long(self) -> int:
        bits = 0
        for index in range(MAX_VARINT_BYTES):
            (byte,) = self.take(1)
            bits |= (byte & PAYLOAD) << (BITS_PER_BYTE * index)
            if byte < MORE:
                return (bits >> 1) ^ -(bits & 1)
        raise Fault(Reason.MALFORMED, f"{self._what} has a number of more than 64 bits")

    def sized(self) -> bytes:
        return self.take(self.long())
