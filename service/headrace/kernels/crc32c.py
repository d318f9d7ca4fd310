"""CRC-32C and the TFRecord frame that it protects: length, its CRC, payload, its CRC."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from headrace.kernels.jit import Bytes, helper
from headrace.kernels.memory import load

LENGTH_BYTES = 8
CRC_BYTES = 4
HEADER_BYTES = LENGTH_BYTES + CRC_BYTES

_POLYNOMIAL = 0x82F63B78
_ALL_BITS = 0xFFFFFFFF
_MASK_DELTA = 0xA282EAD8
_MASK_ROTATION = 15
_CRC_BITS = 32
_WORD_BYTES = 8
_BYTE_BITS = 8
_BYTE_MASK = 0xFF


def _byte_table() -> Any:
    table = np.arange(_BYTE_MASK + 1, dtype=np.int64)
    for _ in range(_BYTE_BITS):
        table = (table >> 1) ^ (table & 1) * _POLYNOMIAL
    return table


_TABLE = _byte_table()


def _instruction(name: str, crc: Any, operand: Any) -> Any:
    def typed(_: Any, _crc: Any, _operand: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            shape = ir.FunctionType(args[0].type, [arg.type for arg in args])
            return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)

        return crc(crc, operand), generate

    return intrinsic(typed)


_add_word = _instruction("llvm.x86.sse42.crc32.64.64", types.int64, types.int64)
_add_byte = _instruction("llvm.x86.sse42.crc32.32.8", types.uint32, types.uint8)


@helper
def add_by_instruction(crc: int, data: Bytes, start: int, end: int) -> int:
    while end - start >= _WORD_BYTES:
        crc = _add_word(crc, load(data, start, np.int64))
        start += _WORD_BYTES
    while start < end:
        crc = _add_byte(np.uint32(crc), load(data, start, np.uint8))
        start += 1
    return crc


@helper
def add_by_table(crc: int, data: Bytes, start: int, end: int) -> int:
    for pos in range(start, end):
        crc = _TABLE[(crc ^ load(data, pos, np.uint8)) & _BYTE_MASK] ^ (crc >> _BYTE_BITS)
    return crc


def _target_has_instruction() -> bool:
    _triple, _cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return "+sse4.2" in features.split(",")


add = add_by_instruction if _target_has_instruction() else add_by_table


@helper
def crc32c(data: Bytes, start: int, end: int) -> int:
    return add(_ALL_BITS, data, start, end) ^ _ALL_BITS


@helper
def _masked(crc: int) -> int:
    """The checksum as a TFRecord stores it."""
    rotated = (crc >> _MASK_ROTATION) | (crc << (_CRC_BITS - _MASK_ROTATION))
    return (rotated + _MASK_DELTA) & _ALL_BITS


@helper
def masked_crc(data: Bytes, start: int, end: int) -> int:
    return _masked(crc32c(data, start, end))


@helper
def two_masked_crcs(data: Bytes, start: int, end: int, other_start: int, other_end: int) -> tuple[int, int]:
    """Each word of a checksum waits for the one before, so two side by side take no longer than one."""
    crc = other = _ALL_BITS
    shared = min(end - start, other_end - other_start) & -_WORD_BYTES
    for word in range(shared // _WORD_BYTES):
        at = word * _WORD_BYTES
        crc = add(crc, data, start + at, start + at + _WORD_BYTES)
        other = add(other, data, other_start + at, other_start + at + _WORD_BYTES)
    crc, other = add(crc, data, start + shared, end), add(other, data, other_start + shared, other_end)
    return _masked(crc ^ _ALL_BITS), _masked(other ^ _ALL_BITS)
