"""NumPy's judgement of statistics."""

import numpy as np
import pytest


def assert_describes(described, values, nulls=0):
    """`values` is flat, and holds no nulls."""
    values = np.asarray(values)
    finite = values[np.isfinite(values)]
    assert (described.count, described.nulls) == (len(values), nulls)
    if hasattr(described, "nans"):
        assert (described.nans, described.infinities) == (np.isnan(values).sum(), np.isinf(values).sum())
    if not len(finite):
        assert (described.min, described.max, described.mean, described.variance) == (None,) * 4
        return
    assert (described.min, described.max) == (finite.min().item(), finite.max().item())
    wide = finite.astype(np.float64)
    rounding = 1e-14 * np.abs(wide).max()
    assert described.mean == pytest.approx(wide.mean(), rel=0, abs=1e-10 * np.ptp(wide) + rounding)
    assert described.variance**0.5 == pytest.approx(wide.std(), rel=1e-8, abs=rounding)
    counts, edges = described.histogram
    assert list(counts) == np.bincount(np.searchsorted(edges, wide, "right") - 1).tolist()
    assert len(counts) == len(edges) - 1 <= 16


def assert_describes_elements(described, rows):
    """`rows` has NaN for a null."""
    rows = np.ma.masked_invalid(np.asarray(rows, np.float64))
    np.testing.assert_allclose(described.element_mean, rows.mean(0).filled(np.nan), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(described.element_variance, rows.var(0).filled(np.nan), rtol=1e-7, atol=1e-12)
