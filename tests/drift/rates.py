"""How often generated data raises an alarm. `python -m tests.drift.rates` prints the manual's table."""

import sys

import numpy as np

from headrace.drift.compare import compare_profiles
from tests.drift.tables import THRESHOLD, baseline_of, profiles_of

BASELINE_ROWS = 10_000
NOON_SECONDS = 1_767_268_800


def words(prefix, numbers):
    return np.char.add(prefix, np.asarray(numbers).astype(str))


def shop(rng, rows, day=0):
    """The same data on any day. Its ids and times move on."""
    order = day * 100_000 + np.arange(rows)
    return {
        "price": rng.lognormal(3, 1.5, rows),
        "quantity": rng.poisson(0.7, rows),
        "constant": np.full(rows, 7),
        "paid": rng.random(rows) < 0.3,
        "country": rng.choice(["US", "DE", "FR", "JP", "IS"], rows, p=[0.5, 0.25, 0.15, 0.099, 0.001]),
        "product": words("p", rng.zipf(1.3, rows)),
        "shop": words("s", rng.integers(500, size=rows)),
        "customer": words("c", rng.integers(1400, size=rows)),
        "discount": np.ma.array(rng.normal(size=rows), mask=rng.random(rows) < 0.1),
        "score": np.where(rng.random(rows) < 0.02, np.nan, rng.random(rows)),
        "basket": [rng.normal() + rng.normal(0, 0.01, size) for size in rng.geometric(0.2, rows) - 1],
        "token": words("t", rng.integers(2**62, size=rows)),
        "number": order + rng.integers(3, size=rows),
        "seen": (NOON_SECONDS + day * 86_400 + rng.integers(86_400, size=rows)) * 1000,
    }


def wide(rng, rows, day=0):
    return {f"x{number}": rng.lognormal(size=rows) for number in range(200)}


def replaced(rng, values, share, value):
    return np.where(rng.random(len(values)) < share, value, values)


CHANGES = {
    "A log-normal price, times 4": ("price", lambda rng, values: values * 4),
    "A new country has 40% of the rows": ("country", lambda rng, values: replaced(rng, values, 0.4, "BR")),
    "40% of unique tokens become one value": ("token", lambda rng, values: replaced(rng, values, 0.4, "")),
    "Nulls go from 10% to 50%": (
        "discount",
        lambda rng, values: np.ma.array(values.data, mask=rng.random(len(values)) < 0.5),
    ),
    "40% of the values become NaN": ("score", lambda rng, values: replaced(rng, values, 0.4, np.nan)),
    "Arrays are cut to one item": ("basket", lambda rng, values: [each[:1] for each in values]),
}


def drifted(baseline, table):
    return [each.name for each in compare_profiles(baseline, profiles_of(table), THRESHOLD) if each.drifted]


def false_alarms(make, baseline_rows, rows, runs, runs_per_baseline=10):
    """The features named in each run that names any."""
    alarms = []
    for seed in range(runs):
        rng = np.random.default_rng([seed, baseline_rows, rows])
        if seed % runs_per_baseline == 0:
            baseline = baseline_of(make(rng, baseline_rows))
        alarms += filter(None, [drifted(baseline, make(rng, rows, day=3))])
    return alarms


def detections(rows, runs, runs_per_baseline=10):
    """For each change, how many runs name its feature. A run makes them all, each to another feature."""
    found = dict.fromkeys(CHANGES, 0)
    for seed in range(runs):
        rng = np.random.default_rng([seed, rows])
        if seed % runs_per_baseline == 0:
            baseline = baseline_of(shop(rng, BASELINE_ROWS))
        table = shop(rng, rows, day=3)
        names = drifted(
            baseline, table | {name: change(rng, table[name]) for name, change in CHANGES.values()}
        )
        for title, (name, _) in CHANGES.items():
            found[title] += name in names
    return found


def main(runs=500):
    sizes = (30, 100, 1000)
    print(f"Alarms in {runs} runs, with", *sizes, "rows")
    for title, make, rows in [
        ("14 features", shop, 10_000),
        ("14 features", shop, 30),
        ("200 features", wide, 10_000),
    ]:
        counts = [len(false_alarms(make, rows, size, runs)) for size in sizes]
        print(f"No change, {title}, a baseline of {rows:,} rows:", *counts, flush=True)
    found = [detections(size, runs) for size in sizes]
    for title in CHANGES:
        print(f"{title}:", *(each[title] for each in found))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
