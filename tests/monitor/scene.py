"""A monitor with a clock that the test moves, and the reports that a consumer loop would make."""

from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np

from headrace.config import load_config
from headrace.features.batch import Batch, Column, Decoded, Layout
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.messages import NO_TIMESTAMP, BadMessages, Messages
from headrace.monitor.monitor import Monitor, Progress

MESSAGE_BYTES = 10
SPEED = FeatureSet(
    [
        Feature("speed-present", "speed-present", DType.BOOL, is_mask=True),
        Feature("speed", "speed", DType.FLOAT32, mask="speed-present", nullable=True),
        Feature("driver", "driver", DType.BYTES),
    ]
)
CTR = {
    "rows": "cars",
    "labels": {"clicks": {"key": "id", "within": "30m"}},
    "lookups": {"owners": {"key": "id"}},
    "sample": {"keep": 0.1, "by": "id"},
}
JOINED = {
    "output": {"path": "s3://bucket/sets"},
    "topics": {
        "cars": {"format": "example", "time": "at", "where": "driver != 'Private Name'"},
        "clicks": {"format": "example", "time": "at"},
        "owners": {"format": "example", "time": "at"},
    },
    "joins": {"ctr": CTR},
}
"""A Scene's settings, with row steps and a join."""


class Writer(NamedTuple):
    id: str
    dropped_fields: tuple = ()
    problem: str | None = None


class Scene:
    def __init__(self, now=1_800_000_000.0, **settings):
        self.now = now
        self.config = load_config(
            {
                "kafka": {"bootstrap.servers": "127.0.0.1:1"},
                "http": {"port": 0},
                "topics": {"cars": {"format": "example"}},
            }
            | settings
        )
        self.monitor = Monitor(self.config, clock=lambda: self.now)
        self.topic = self.monitor.topics["cars"]
        self._read = 0

    def run(self, seconds, read=0, lag=0, growth=0, dropped=0):
        """Each second, read so many messages while the lag changes by `growth`."""
        for second in range(seconds):
            self.now += 1
            self._read += read
            self.topic.decoded(decoded(read - dropped, dropped=dropped))
            self.topic.progress(0, Progress(self._read, 0, self._read + lag + second * growth))
            self.monitor.turn()

    def bad_message(self, offset, fault, skipped=()):
        self.topic.bad_messages(BadMessages(Messages.of([b""], offsets=[offset]), [fault]), skipped)

    def lags(self, lags, read):
        for lag in lags:
            self.run(1, read=read, lag=lag)

    def metric(self, name, **labels):
        return self.monitor.registry.get_sample_value(f"headrace_{name}", labels)

    def problems(self):
        return {problem["title"]: problem for problem in self.monitor.status()["problems"]}


def decoded(rows, columns=None, features=SPEED, tombstones=0, dropped=0, timeless=0):
    batch = Batch.from_columns(
        Layout(features), rows, {name: Column(np.array(values)) for name, values in (columns or {}).items()}
    )
    messages = Messages.of([bytes(MESSAGE_BYTES)] * (rows + dropped) + [None] * tombstones)
    made = Decoded(messages, batch, np.arange(rows), {}, [], np.zeros(len(messages), np.int64))
    made.dropped = {"where": rows + np.arange(dropped)}
    made.own_times_ms = np.where(np.arange(rows) < timeless, NO_TIMESTAMP, 1)
    return made


def get(url, **headers):
    """The status and the body."""
    try:
        with urlopen(Request(url, headers=headers), timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()
