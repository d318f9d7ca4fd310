import io
import subprocess
import sys
from os import environ

import fastavro
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

from headrace.kernels import crc32c
from headrace.kernels.jit import as_bytes
from headrace.kernels.varint import CUT_SHORT, TOO_LONG, read_varint, read_zigzag, varint_size, write_varint

pytestmark = pytest.mark.kernels

LONGS = st.integers(-(2**63), 2**63 - 1)
# From RFC 3720, appendix B.4, and the check value that every CRC catalogue gives.
VECTORS = {
    bytes(32): 0x8A9136AA,
    b"\xff" * 32: 0x62A8AB43,
    bytes(range(32)): 0x46DD794E,
    b"123456789": 0xE3069283,
}


@njit
def zigzag(data, end):
    return read_zigzag(data, 0, end)


@njit
def round_trip(out, value):
    end = write_varint(out, 0, value)
    return read_varint(out, 0, end), varint_size(value)


@njit
def both_crcs(data, start):
    return crc32c.crc32c(data, start, len(data)), crc32c.add_by_table(2**32 - 1, data, start, len(data)) ^ (
        2**32 - 1
    )


@given(LONGS)
def test_a_long_matches_fastavro(value):
    encoded = io.BytesIO()
    fastavro.schemaless_writer(encoded, "long", value)
    data = as_bytes(encoded.getvalue())
    assert zigzag(data, len(data)) == (value, len(data))
    assert zigzag(data, len(data) - 1)[1] == CUT_SHORT


@pytest.mark.parametrize("after", [b"\0", b"\xff"])
def test_the_bytes_after_a_varint_change_nothing(after):
    for value in (each for bits in range(64) for each in (2**bits - 1, -(2**bits), 2**bits // 3)):
        encoded = io.BytesIO()
        fastavro.schemaless_writer(encoded, "long", value)
        size, data = encoded.tell(), as_bytes(encoded.getvalue() + after * 9)
        assert zigzag(data, len(data)) == (value, size)
        assert zigzag(data, size - 1)[1] == CUT_SHORT


@pytest.mark.parametrize("data", [b"\xff" * 9 + b"\x02", b"\x80" * 10 + b"\x00"])
def test_more_than_64_bits(data):
    assert zigzag(as_bytes(data), len(data))[1] == TOO_LONG


@given(LONGS)
def test_a_varint_reads_back(value):
    (read, end), size = round_trip(np.zeros(10, np.uint8), value)
    assert (read, end) == (value, size)


@pytest.mark.parametrize("data", VECTORS)
def test_published_checksums(data):
    assert both_crcs(as_bytes(data), 0) == (VECTORS[data], VECTORS[data])


@given(st.binary(min_size=8, max_size=3000), st.integers(0, 8))
def test_the_instruction_and_the_table_agree(data, start):
    chosen, by_table = both_crcs(as_bytes(data), start)
    assert chosen == by_table


def test_a_cpu_without_the_instruction_uses_the_table():
    script = "from headrace.kernels.crc32c import *; print(add is add_by_table)"
    generic = environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=generic) == b"True\n"
