import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import HeadraceError
from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.features.statistics.accumulator import Accumulator
from headrace.features.statistics.described import describe
from headrace.features.statistics.recent import RecentStatistics
from headrace.features.statistics.summary import Statistics
from tests.features.statistics.oracle import assert_describes, assert_describes_elements

pytestmark = pytest.mark.kernels


def value(name, dtype, *levels, mask=None):
    return Feature(name, name, DType(dtype), levels, mask)


def mask(name, *levels):
    return Feature(name, name, DType.BOOL, levels, is_mask=True)


def batch_of(columns):
    """From {Feature: values, or (values, lengths of each level)}."""
    named = {}
    for feature, given_values in columns.items():
        values, *lengths = given_values if feature.levels else [given_values]
        named[feature.name] = Column(values, tuple(np.cumsum([0, *each]) for each in lengths))
    first = next(iter(named.values()))
    rows = len(first.row_splits[0]) - 1 if first.row_splits else len(first.values)
    return Batch.from_columns(Layout(FeatureSet(columns)), rows, named)


def accumulated(batch, *selections):
    accumulator = Accumulator(batch.features)
    for rows in selections or [None]:
        accumulator.add(batch, rows)
    return accumulator.result()


def stored(statistics):
    return Statistics.from_json(json.loads(json.dumps(statistics.to_json(), allow_nan=False)))


def every_way(batch, rows=None):
    """The same rows added at once, added in pieces, and merged from stored pieces."""
    rows = np.arange(len(batch)) if rows is None else rows
    pieces = np.split(rows, [1, 1, len(rows) // 3 + 1, len(rows) // 2 + 1])
    merged = Statistics.merge(stored(accumulated(batch, piece)) for piece in pieces)
    ways = [accumulated(batch, rows), accumulated(batch, *pieces), stored(merged)]
    assert {way.rows for way in ways} == {len(rows)}
    return [describe(way, batch.features) for way in ways]


SAMPLES = {
    "normal": lambda random: random.normal(size=3000),
    "far from zero": lambda random: 2458493.5 + random.normal(size=3000) * 1e-4,
    "rising": lambda _: 1.01 ** np.arange(3000),
    "falling": lambda _: -np.arange(3000.0),
    "outlier first": lambda random: np.append(1e12, random.normal(size=3000)),
    "constant": lambda _: np.full(3000, 0.1),
    "zeros": lambda _: np.zeros(3000),
    "not finite": lambda random: random.choice([np.nan, np.inf, -np.inf, 1.5, -2], 3000),
    "never finite": lambda random: random.choice([np.nan, np.inf, -np.inf], 3000),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_reals_equal_numpy(sample, dtype):
    values = SAMPLES[sample](np.random.default_rng(0)).astype(dtype)
    for described in every_way(batch_of({value("x", dtype): values})):
        assert_describes(described["x"], values)


@given(st.lists(st.tuples(st.floats(width=32), st.integers(-(2**63), 2**63 - 1), st.booleans()), max_size=30))
def test_any_values_under_a_mask_equal_numpy(rows):
    reals, integers, present = (np.array([row[i] for row in rows], kind) for i, kind in enumerate("fq?"))
    columns = {value("real", "float32", mask="m"): reals, value("integer", "int64", mask="m"): integers}
    for described in every_way(batch_of({mask("m"): present, **columns})):
        assert list(described) == ["real", "integer"]
        assert_describes(described["real"], reals[present], nulls=(~present).sum())
        assert_describes(described["integer"], integers[present], nulls=(~present).sum())


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_extreme_doubles_never_overflow_what_is_stored(values):
    for described in every_way(batch_of({value("x", "float64"): np.array(values)})):
        x = described["x"]
        assert min(values) == x.min <= x.mean <= x.max == max(values)
        assert sum(x.histogram.counts) == len(values)


def test_the_largest_doubles_keep_their_mean():
    most = sys.float_info.max
    for described in every_way(batch_of({value("x", "float64"): np.array([most, -most, most, most])})):
        assert described["x"].mean == pytest.approx(most / 2)
        assert described["x"].variance == math.inf


def test_a_constant_has_no_variance():
    for described in every_way(batch_of({value("x", "float64"): np.full(1001, 0.1)})):
        assert (described["x"].mean, described["x"].variance) == (0.1, 0)


def test_bins_of_small_integers_hold_one_value_each():
    described = every_way(batch_of({value("label", "int64"): np.array([0, 1, 1, 3])}))[-1]["label"]
    assert described.histogram == ((1, 2, 0, 1), (0, 1, 2, 3, 4))


def test_bytes_give_their_lengths():
    texts = np.array([b"", b"abc", b"", b"hello"], object)
    batch = batch_of({mask("m"): np.array([1, 1, 0, 1]), value("text", "bytes", mask="m"): texts})
    for described in every_way(batch):
        text = described["text"]
        assert (text.count, text.null_ratio, text.mean, text.histogram) == (3, 0.25, None, None)
        assert_describes(text.byte_lengths, [0, 3, 5], nulls=1)
        with pytest.raises(HeadraceError, match="'text' has no finite numbers"):
            _ = text.normalization


@pytest.mark.parametrize("share", [1, 0.5, 0])
def test_chosen_rows_of_nested_arrays(share):
    random = np.random.default_rng(1)
    outer, inner = Level("grid", "grid", "grid-present"), Level("grid-item", "grid-item")
    present = random.random(300) < 0.8
    outer_lengths = random.integers(5, size=300) * present
    inner_lengths = random.choice([0, 1, 3, 1000], outer_lengths.sum(), p=[0.3, 0.3, 0.39, 0.01])
    values = random.integers(-(2**60), 2**60, inner_lengths.sum())
    filled = random.random(len(values)) < 0.9
    batch = batch_of(
        {
            mask("grid-present"): present,
            mask("filled", outer, inner): (filled, outer_lengths, inner_lengths),
            value("grid", "int64", outer, inner, mask="filled"): (values, outer_lengths, inner_lengths),
        }
    )
    chosen = random.random(300) < share
    chosen_inner = np.repeat(chosen, outer_lengths)
    chosen_values = np.repeat(chosen_inner, inner_lengths)
    for described in every_way(batch, np.flatnonzero(chosen)):
        grid = described["grid"]
        assert_describes(grid, values[chosen_values & filled], nulls=(chosen_values & ~filled).sum())
        assert_describes(grid.lengths[0], outer_lengths[chosen & present], nulls=(chosen & ~present).sum())
        assert_describes(grid.lengths[1], inner_lengths[chosen_inner])
        assert grid.null_ratio == pytest.approx(0.28 if share else 0, abs=0.06)
        assert grid.normalization["axis"] is None if share else grid.mean is None


@pytest.mark.parametrize("shape", [(3,), (1000,), (4, 5)])
def test_a_fixed_shape_has_moments_for_each_element_and_padding_is_null(shape):
    random = np.random.default_rng(2)
    scales = 10.0 ** random.integers(-3, 4, shape)
    rows = (random.normal(1000, 1, (200, *shape)) * scales).astype(np.float32)
    rows[:, -1] = np.nan
    rows[150, 0] = np.inf
    present = np.append(False, random.random(199) < 0.99)
    levels = [
        Level(f"l{depth}", f"l{depth}", None if depth else "m", size) for depth, size in enumerate(shape)
    ]
    lengths = [[size] * 200 * math.prod(shape[:depth]) for depth, size in enumerate(shape)]
    batch = batch_of({mask("m"): present, value("e", "float32", *levels): (rows.ravel(), *lengths)})
    for described in every_way(batch):
        assert_describes(described["e"], rows[present].ravel(), nulls=rows[~present].size)
        assert_describes_elements(described["e"], rows[present])
        assert described["e"].null_ratio == pytest.approx((~present).mean())
        assert np.isfinite(described["e"].normalization["mean"]).all()


def test_versions_with_different_features_merge():
    old = accumulated(batch_of({value("a", "int64"): np.array([1, 2])}))
    new_batch = batch_of({value("a", "int64"): np.array([3]), value("b", "int64"): np.array([7])})
    described = describe(Statistics.merge([old, accumulated(new_batch)]), new_batch.features)
    assert_describes(described["a"], [1, 2, 3])
    assert_describes(described["b"], [7])


def test_the_stored_form_never_changes():
    pair = Level("pair", "pair", size=2)
    batch = batch_of({value("pair", "float32", pair): (np.array([0, 1, 2, 1]), [2, 2])})
    elements = [[2], "AAAAAAAA8D8AAAAAAADwPwAAAAAAAPA/AAAAAAAAAAA="]
    assert accumulated(batch).to_json() == {
        "rows": 2,
        "features": {"pair": [0, 0, 0, 0.0, 2.0, 1.0, 0.5**0.5, [1, 0, 0, 0, 2, 0, 0, 0, 1], elements]},
        "arrays": {"pair": [0, 0, 0, 2, 2, 2.0, 0.0, [2]]},
    }


def test_400_features_stay_small():
    random = np.random.default_rng(3)
    batch = batch_of({value(f"sensor.f{i}", "float32"): random.normal(size=5000) for i in range(400)})
    assert len(json.dumps(accumulated(batch).to_json(), separators=",:")) < 64 * 1024


@pytest.mark.parametrize("rows", [[2], [-1], range(3)])
def test_rows_outside_the_batch_are_refused(rows):
    with pytest.raises(IndexError):
        accumulated(batch_of({value("x", "int64"): np.array([1, 2])}), rows)


def test_a_sensor_that_goes_silent_or_sticks_at_zero_shows_in_the_recent_figures():
    def readings(present, speed):
        silent, stuck = value("silent", "float32", mask="m"), value("stuck", "float32")
        return batch_of({mask("m"): np.full(500, present), silent: np.ones(500), stuck: np.full(500, speed)})

    now = [0.0]
    recent = RecentStatistics(readings(True, 0).features, clock=lambda: now[0])
    recent.add(readings(True, 80))
    assert recent.read() == {"silent": (0, 1), "stuck": (0, 80)}
    now[0] = 200
    recent.add(readings(False, 0))
    assert recent.read() == {"silent": (0.5, 1), "stuck": (0, 40)}
    now[0] = 310
    assert recent.read() == {"silent": (1, None), "stuck": (0, 0)}
    now[0] = 10_000
    assert recent.read() == {}
