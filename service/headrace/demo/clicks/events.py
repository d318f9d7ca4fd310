"""A made-up week of adverts. People click more on what interests them or they just saw, and at night."""

import math
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

# The embedded broker keeps about 5 MiB of a partition, and these get under 2 MiB each.
PARTITIONS = {"impressions": 6, "clicks": 2, "customers": 1}
IMPRESSIONS = 60_000

_START, _WEEK = datetime(2025, 3, 3, tzinfo=UTC), timedelta(days=7)
_INTERESTS = ["books", "garden", "music", "sport", "travel"]
_ADS_PER_INTEREST, _SITES, _CUSTOMERS = 4, 12, 2000
_BOT_SHARE, _SIGNED_OUT_SHARE, _CHANGING_SHARE = 0.05, 0.1, 0.3
_LATE_SHARE, _DOUBLE_CLICK_SHARE = 0.05, 0.1
_EVENING_HOUR = 18


class Event(NamedTuple):
    topic: str
    key: str
    fields: dict[str, Any]


class _Customer(NamedTuple):
    first_interest: str
    changed_at: datetime | None
    later_interest: str

    def interest_at(self, time: datetime) -> str:
        return self.later_interest if self.changed_at and self.changed_at <= time else self.first_interest


def events() -> Iterator[Event]:
    """The same ones every time."""
    rng = random.Random(0)
    customers = [_new_customer(rng) for _ in range(_CUSTOMERS)]
    for user, customer in enumerate(customers):
        for time in filter(None, (_START - _WEEK, customer.changed_at)):
            fields = {"id": user, "changed_at": time, "interest": customer.interest_at(time)}
            yield Event("customers", str(user), fields)
    for number in range(IMPRESSIONS):
        user, time = rng.randrange(_CUSTOMERS), _START + _WEEK * number / IMPRESSIONS
        yield from _visit(rng, f"r{number}", time, user, customers[user].interest_at(time))


def _new_customer(rng: random.Random) -> _Customer:
    first, later = rng.sample(_INTERESTS, 2)
    return _Customer(first, _START + _WEEK * rng.random() if rng.random() < _CHANGING_SHARE else None, later)


def _visit(rng: random.Random, request: str, time: datetime, user: int, interest: str) -> Iterator[Event]:
    subject, design, site = rng.choice(_INTERESTS), rng.randrange(_ADS_PER_INTEREST), rng.randrange(_SITES)
    recent, is_bot = rng.choices(_INTERESTS, k=rng.randrange(6)), rng.random() < _BOT_SHARE
    impression = {
        "request": request,
        "shown_at": time,
        "user": None if rng.random() < _SIGNED_OUT_SHARE else user,
        "ad": f"{subject}-{design}",
        "site": f"site-{site}",
        "recent": recent,
        "is_bot": is_bot,
    }
    yield Event("impressions", request, impression)
    appeal = 2.5 * (subject == interest) + (subject in recent[-3:]) + 0.5 * (time.hour >= _EVENING_HOUR)
    logit = 0 if is_bot else -5 + appeal + 0.3 * design + site / _SITES
    if rng.random() < 1 / (1 + math.exp(-logit)):
        minutes = rng.uniform(45, 300) if rng.random() < _LATE_SHARE else rng.expovariate(1)
        for seconds in range(1 + (rng.random() < _DOUBLE_CLICK_SHARE)):
            clicked_at = time + timedelta(minutes=minutes, seconds=seconds)
            yield Event("clicks", request, {"request": request, "clicked_at": clicked_at})
