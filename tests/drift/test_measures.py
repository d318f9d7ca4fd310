"""The distances against their definitions, and what does and does not raise an alarm."""

import uuid
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.drift import rates
from tests.drift.rates import words
from tests.drift.tables import baseline_of, compared, profiles_of

ROWS = 2000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def one(before, now, name="x"):
    return compared({name: before}, {name: now})[name]


def distances(feature):
    return {each.name: each.distance for each in feature.measures}


def drifted_measures(feature):
    return [each.name for each in feature.measures if each.drifted]


def shuffled(values):
    """So that no example looks like a counter."""
    return np.random.default_rng(0).permutation(values)


numbers = st.lists(st.integers(-3, 3).map(float) | st.floats(-1e6, 1e6), min_size=1, max_size=300)
letters = st.lists(st.sampled_from("abcde"), min_size=1, max_size=100)


@settings(max_examples=60)
@given(numbers, numbers)
def test_kolmogorov_smirnov_is_the_largest_gap_between_the_cumulative_shares(before, now):
    before, now = shuffled(before), shuffled(now)
    exact = max(abs((before <= each).mean() - (now <= each).mean()) for each in [*before, *now])
    assert distances(one(before, now))["values"] == pytest.approx(exact, abs=0.01)
    expected = np.quantile(before, [0, 0.25, 0.5, 0.75, 1], method="inverted_cdf")
    assert profiles_of({"x": before})["x"].numbers.percentiles[::25] == expected.tolist()


@settings(max_examples=60)
@given(letters, letters)
def test_total_variation_is_half_the_sum_of_the_changes_in_share(before, now):
    first, second = Counter(before), Counter(now)
    exact = sum(abs(first[each] / len(before) - second[each] / len(now)) for each in "abcde") / 2
    found = distances(one(shuffled(before * 20), shuffled(now * 20)))
    assert found["categories"] == pytest.approx(exact, abs=1e-4)


def test_nulls_nans_infinities_and_lengths():
    before = {
        "maybe": np.ma.array([1, 1, 1, 1], mask=[1, 0, 0, 0]),
        "float": np.array([np.nan, 1, 1, 1]),
        "list": [np.ones(size) for size in (0, 1, 1, 2)],
    }
    now = {
        "maybe": np.ma.array([0, 0, 0, 1], mask=[1, 1, 1, 0]),
        "float": np.array([np.inf, np.nan, np.nan, 1]),
        "list": [np.ones(size) for size in (2, 2, 2, 3)],
    }
    assert {name: distances(each) for name, each in compared(before, now).items()} == {
        "maybe": {"values": 0, "nulls": 0.5},
        "float": {"values": 0, "NaNs": 0.25, "infinities": 0.25},
        "list": {"values": 0, "array lengths": 0.75},
    }


@pytest.mark.parametrize(("baseline_rows", "rows"), [(2000, 30), (2000, 300), (30, 30), (30, 2000), (5, 500)])
def test_the_same_data_raises_no_alarm(baseline_rows, rows):
    assert rates.false_alarms(rates.shop, baseline_rows, rows, runs=10) == []


def test_200_features_raise_no_more_alarms_than_one():
    assert rates.false_alarms(rates.wide, 1000, 30, runs=10) == []


def test_each_change_is_found_in_100_rows():
    assert set(rates.detections(100, runs=10).values()) == {10}


def test_a_fourfold_price_is_usually_found_in_30_rows(rng):
    baseline = baseline_of({"price": rng.lognormal(size=ROWS)})
    assert sum(bool(rates.drifted(baseline, {"price": 4 * rng.lognormal(size=30)})) for _ in range(100)) >= 95


def test_a_small_change_is_no_drift_however_sure(rng):
    (measure,) = one(rng.normal(size=10_000), rng.normal(0.15, size=10_000)).measures
    assert measure.noise < measure.distance < measure.limit == 0.1


def test_constants_and_widths():
    tenths = np.full(50, 0.1)
    assert distances(one(tenths, tenths * 2)) == {"values": 1}
    assert distances(one(tenths.astype(np.float32), tenths)) == {"values": 0}
    assert drifted_measures(one(np.full(50, 3), np.tile([3, np.nan], 25))) == ["NaNs"]
    assert drifted_measures(one(np.ma.array(tenths, mask=False), np.ma.array(tenths, mask=True))) == ["nulls"]


def test_the_items_of_one_row_count_as_one_value(rng):
    def embeddings(rows):
        return [rng.normal() + np.zeros(300) for _ in range(rows)]

    assert profiles_of({"x": embeddings(20)})["x"].numbers.size == 20
    baseline = baseline_of({"x": embeddings(500)})
    assert not any(rates.drifted(baseline, {"x": embeddings(20)}) for _ in range(20))


@pytest.mark.parametrize("rows", [30, ROWS])
def test_many_rare_categories_that_are_all_renamed(rng, rows):
    assert one(words("a", rng.integers(300, size=ROWS)), words("A", rng.integers(300, size=rows))).drifted


def test_free_text_is_compared_by_length_and_stays_out_of_the_baseline(rng):
    texts = np.array([f"{number} {'x' * rng.integers(200)}" for number in range(ROWS)])
    assert baseline_of({"x": texts})["x"].categories.counts == {}
    assert drifted_measures(one(texts, texts.astype("U20"))) == ["byte lengths"]


def test_long_and_binary_values_are_shortened_and_kept_apart():
    values = np.array([b"x" * 5000 + b"a", b"x" * 5000 + b"b", b"\xff\x01", b"\xff\x02"] * 10)
    counts = baseline_of({"x": values})["x"].categories.counts
    assert list(counts.values()) == [10] * 4 and max(map(len, counts)) < 120


def uuids(rng, count):
    return np.array([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(count)])


DAY_SECONDS, NOON = 86_400, rates.NOON_SECONDS
MOVING = {
    "n": lambda rng, day: day * ROWS + np.arange(ROWS) + rng.integers(30, size=ROWS),
    "uptime": lambda rng, day: day * 1e4 + np.cumsum(rng.random(ROWS)),
    "seen": lambda rng, day: NOON + day * DAY_SECONDS + rng.integers(DAY_SECONDS, size=ROWS),
    "nanos": lambda rng, day: (NOON + day * DAY_SECONDS + rng.integers(9, size=ROWS)) * 10**9,
    "paid_at": lambda rng, day: (NOON + day * DAY_SECONDS) * 1000 * rng.integers(2, size=ROWS),
    "date": lambda rng, day: np.full(ROWS, 20260101 + day),
    "dt": lambda rng, day: np.full(ROWS, f"2026-01-0{1 + day}"),
    "userId": lambda rng, day: day * 500 + rng.integers(1000, size=ROWS),
    "cart_id": lambda rng, day: words(f"{day}-", rng.integers(100, size=ROWS)),
    "visit": lambda rng, day: words("v", (day * ROWS + np.arange(ROWS)) // 50 + rng.integers(2, size=ROWS)),
    "order": lambda rng, day: words("order-", day * ROWS + np.arange(ROWS)),
    "trace": lambda rng, day: uuids(rng, ROWS),
    "device": lambda rng, day: rng.choice(uuids(rng, 100), ROWS),
}


@pytest.mark.parametrize("name", MOVING)
def test_ids_and_times_move_without_an_alarm_but_their_nulls_count(rng, name):
    before, now = (MOVING[name](rng, day) for day in (0, 5))
    assert not one(before, now, name).drifted
    nulls = (np.ma.array(before, mask=False), np.ma.array(now, mask=rng.random(ROWS) < 0.3))
    assert drifted_measures(one(*nulls, name)) == ["nulls"]


STEADY = {
    "store_id": lambda rng: (rng.integers(20, size=ROWS), rng.integers(10, size=ROWS)),
    "paid": lambda rng: (rng.integers(1000, size=ROWS), rng.integers(4000, size=ROWS)),
    "heap_bytes": lambda rng: (rng.integers(10**9, 2 * 10**9, ROWS), rng.integers(10**9, size=ROWS)),
    "cycle": lambda rng: (np.arange(ROWS) % 249, np.arange(ROWS) % 249 * 4),
    "firmware": lambda rng: (np.repeat([1, 2], ROWS // 2), np.full(ROWS, 3)),
    "release": lambda rng: (np.repeat(["v1", "v2"], ROWS // 2), np.full(ROWS, "v3")),
    "request_id": lambda rng: (uuids(rng, ROWS), rates.replaced(rng, uuids(rng, ROWS), 0.3, "unknown")),
    "turned_counter": lambda rng: (rng.integers(100, size=ROWS), np.arange(ROWS)),
}


@pytest.mark.parametrize("name", STEADY)
def test_a_feature_that_only_resembles_them_still_drifts(rng, name):
    assert one(*STEADY[name](rng), name).drifted
