import numpy as np
import pytest

from headrace.config import SplitsConfig
from headrace.features.splits import Splitter
from tests.steps.support import column, impression, run

pytestmark = pytest.mark.kernels

ROWS = [impression(id, user=f"u{id % 1000}", is_bot=id % 4 == 0) for id in range(8000)]


def point(data):
    """As the manual defines it."""
    bits = 0xCBF29CE484222325
    for byte in b"sample" + data:
        bits = (bits ^ byte) * 0x100000001B3 % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return ((bits ^ bits >> 31) >> 11) / 2**53


def test_it_keeps_a_share_of_the_rows_that_meet_its_where_and_all_others(tmp_path):
    decoded = run(tmp_path, ROWS, sample={"keep": 0.2, "where": "not is_bot", "by": "id"})
    kept = [row for row in ROWS if row["is_bot"] or point(row["id"].to_bytes(8, "little")) < 0.2]
    assert column(decoded, "id") == [row["id"] for row in kept]
    assert column(decoded, "sample-weight") == [1 if row["is_bot"] else 5 for row in kept]
    assert len(decoded.dropped["sample"]) == len(ROWS) - len(kept)
    assert sum(column(decoded, "sample-weight")) == pytest.approx(len(ROWS), rel=0.05)


def test_by_default_it_goes_by_the_offset(tmp_path):
    places = [(3).to_bytes(8, "little") + (100 + id).to_bytes(8, "little") for id in range(500)]
    expected = [id for id, place in enumerate(places) if point(place) < 0.5]
    assert column(run(tmp_path, ROWS[:500], sample={"keep": 0.5}), "id") == expected


@pytest.mark.parametrize(
    ("by", "features"), [("user", {"exclude": ["user"]}), ("who", {"add": {"who": "user"}})]
)
def test_it_can_go_by_an_excluded_or_an_added_feature(tmp_path, by, features):
    decoded = run(tmp_path, ROWS, sample={"keep": 0.3, "by": by}, features=features)
    assert column(decoded, "id") == [row["id"] for row in ROWS if point(row["user"].encode()) < 0.3]


def test_it_is_independent_of_the_splits(tmp_path):
    decoded = run(tmp_path, ROWS, sample={"keep": 0.25, "by": "id"})
    splits = SplitsConfig(by="id", fractions={"a": 0.25, "b": 0.75})
    assert np.mean(Splitter(splits, decoded.batch.features).assign(decoded)) == pytest.approx(0.75, abs=0.04)
