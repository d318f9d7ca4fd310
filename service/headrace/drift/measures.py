"""Distances between two samples, each from 0 to 1, and how large chance alone could make them.

`odds` is the most that the chance of a false alarm may be. docs/drift.md gives the formulas.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace.drift.baseline import PERCENTILES, Categories, Numbers, Sampled, Share


class Distance(NamedTuple):
    value: float
    noise: Callable[[float], float]
    """Given odds, the value that two samples of the same data exceed no more often."""


def sampling_noise(sizes: tuple[int, int], odds: float) -> float:
    """The usual critical value of the Kolmogorov-Smirnov test, which is Hoeffding's bound for a share too."""
    return math.sqrt(math.log(2 / odds) * _inverse_size(sizes) / 2)


def kolmogorov_smirnov(before: Numbers, now: Numbers, as_float32: bool = False) -> Distance:
    """Between the percentiles, which is within 0.01 of the distance between the samples."""
    with np.errstate(over="ignore"):
        sides = [
            np.array(each.percentiles[1:], np.float32 if as_float32 else float) for each in (before, now)
        ]
    at_most_before, at_most_now = (np.searchsorted(each, np.concatenate(sides), "right") for each in sides)
    distance = int(np.abs(at_most_before - at_most_now).max()) / PERCENTILES
    return Distance(distance, lambda odds: sampling_noise(_sizes(before, now), odds) + 1 / PERCENTILES)


def share_change(before: Share, now: Share) -> Distance:
    sizes = _sizes(before, now)
    pooled = _pooled(before.share, now.share, sizes)

    def noise(odds: float) -> float:
        # Bernstein's bound is the smaller where the share is close to 0 or 1.
        scale = math.log(2 / odds) * _inverse_size(sizes)
        return min(sampling_noise(sizes, odds), math.sqrt(2 * pooled * (1 - pooled) * scale) + 2 * scale / 3)

    return Distance(abs(before.share - now.share), noise)


def total_variation(before: Categories, now: Categories) -> Distance:
    """All the values that the baseline does not list count as one."""
    sizes = _sizes(before, now)
    shares = [
        (count / before.total, now.counts.get(value, 0) / now.total) for value, count in before.counts.items()
    ]
    shares.append((unlisted_share(before, before), unlisted_share(now, before)))
    distance = sum(abs(first - second) for first, second in shares) / 2
    expected = sum(math.sqrt(_pooled(*each, sizes) * _inverse_size(sizes)) for each in shares) / 2
    return Distance(distance, lambda odds: expected + _unseen_share(before) + sampling_noise(sizes, odds))


def largest_share_change(before: Categories, now: Categories) -> Distance:
    """It finds a value that takes over where there are too many for total variation to rise above noise."""
    most_if_unlisted = before.max_unlisted / before.total
    shares = [
        (count / before.total, now.counts.get(value, 0) / now.total) for value, count in before.counts.items()
    ]
    new_share = (
        max((count for value, count in now.counts.items() if value not in before.counts), default=0)
        / now.total
    )
    shares.append((min(most_if_unlisted, new_share), new_share))
    if not before.max_unlisted:  # Whatever it does not list is new, so those values count as one too.
        new_share = unlisted_share(now, before)
        shares.append((min(_unseen_share(before), new_share), new_share))
    first, second = max(shares, key=lambda each: abs(each[0] - each[1]))
    change = share_change(Share(before.size, first), Share(now.size, second))
    tried = len(before.counts.keys() | now.counts.keys())
    return Distance(change.value, lambda odds: change.noise(odds / tried))


def unlisted_share(sample: Categories, baseline: Categories) -> float:
    return 1 - sum(sample.counts.get(value, 0) for value in baseline.counts) / sample.total


def _unseen_share(sample: Categories) -> float:
    """Good and Turing's estimate: values that a sample missed are as common as those that it has once."""
    return sum(count == 1 for count in sample.counts.values()) / sample.total


def _sizes(before: Sampled, now: Sampled) -> tuple[int, int]:
    return before.size, now.size


def _inverse_size(sizes: tuple[int, int]) -> float:
    return 1 / sizes[0] + 1 / sizes[1]


def _pooled(before: float, now: float, sizes: tuple[int, int]) -> float:
    return (before * sizes[0] + now * sizes[1]) / sum(sizes)
