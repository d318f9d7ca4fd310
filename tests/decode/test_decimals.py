import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.decode.decimals import scaled_decimals
from tests.decode.avro.generate import encode

pytestmark = pytest.mark.kernels


def read(pairs):
    encoded = [unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True) for unscaled, _ in pairs]
    lengths = np.array([len(each) for each in encoded], np.int64)
    spans = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
    return scaled_decimals(b"".join(encoded), spans, np.array([scale for _, scale in pairs])).tolist()


def by_python(pairs):
    return [float(Decimal(f"{unscaled}e{-scale}")) for unscaled, scale in pairs]


UNSCALED = st.integers() | st.integers(-(2**1200), 2**1200)


@given(st.lists(st.tuples(UNSCALED, st.integers(-20, 40) | st.integers(-400, 700))))
def test_decimals_are_the_nearest_float64(pairs):
    assert read(pairs) == by_python(pairs)


def test_numbers_in_the_middle_of_two_float64_and_beside_it():
    middles = [(2**53 + odd) << shift for odd in (1, 3) for shift in (0, 30, 200)]
    pairs = [
        (sign * (middle * 10**scale + step), scale)
        for middle in middles
        for scale in (0, 2, 25, 60)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    assert read(pairs) == by_python(pairs)


def test_absurd_scales_and_lengths():
    huge = 7 * 10**100_000
    pairs = [(5, 2**63 - 1), (5, -(2**63)), (-5, -(2**31)), (0, -(2**31)), (huge, 0), (-huge, 100_001)]
    assert read(pairs) == [0.0, math.inf, -math.inf, 0.0, math.inf, -0.7]


def test_no_bytes_are_zero():
    assert scaled_decimals(b"", np.zeros((2, 2), np.int64), np.array([2, 999])).tolist() == [0.0, 0.0]


@pytest.mark.parametrize("scale", [0, 11, 300])
def test_an_avro_decimal_is_infinite_only_if_its_value_is_too_large(scale):
    schema = {"type": "bytes", "logicalType": "decimal", "precision": 700, "scale": scale}
    pairs = [(sign * 7**power, scale) for power in range(0, 800, 3) for sign in (1, -1)]
    pairs += [(2**1024 - 2**bit, scale) for bit in (0, 969, 971)]
    bodies = [encode("bytes", each.to_bytes(each.bit_length() // 8 + 1, signed=True)) for each, _ in pairs]
    (column,) = headrace.decode_avro_init(schema).decode(bodies).columns.values()
    assert column.values.tolist() == by_python(pairs)
