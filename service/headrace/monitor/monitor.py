"""How the consumer loop reports on itself, and what the HTTP server asks in return."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from prometheus_client import CollectorRegistry

from headrace.config import Config
from headrace.errors import Outage
from headrace.monitor.metrics import Metrics
from headrace.monitor.state import (
    HISTORY_STEP_SECONDS,
    OpenOutage,
    Rebalance,
    Service,
    ServiceState,
    TopicState,
)
from headrace.monitor.status import describe
from headrace.monitor.topic import TopicMonitor

_LIBRDKAFKA_POLL_INTERVAL_MS = 300_000


class Monitor:
    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        self._config, self._clock = config, clock
        states = {name: TopicState() for name in config.topics}
        self._state = ServiceState(states, started_at=clock(), last_turn_at=clock())
        self.registry = CollectorRegistry()
        self._metrics = Metrics(self.registry, self._state)
        self.topics = {name: TopicMonitor(name, each, self._metrics, clock) for name, each in states.items()}

    def turn(self) -> None:
        state = self._state
        state.last_turn_at = now = self._clock()
        if state.phase == "starting":
            state.phase = "running"
        if not state.history or abs(now - state.history[-1].time) >= HISTORY_STEP_SECONDS:
            state.history.append(state.sample(now))

    def polling(self) -> AbstractContextManager[object]:
        return self._metrics.poll_seconds.time()

    def stopping(self) -> None:
        self._state.phase = "stopping"

    def rebalanced(self, kind: Rebalance) -> None:
        self._state.rebalances[kind] += 1

    def outage(self, error: Outage) -> None:
        state, now = self._state, self._clock()
        state.failed_attempts[error.service] += 1
        earlier = state.outages.get(error.service)
        state.outages[error.service] = OpenOutage(earlier.since if earlier else now, error)
        if state.phase == "starting":
            state.last_turn_at = now  # Waiting for a broker is a sign of life, and a restart would not help.

    def recovered(self, service: Service) -> None:
        self._state.outages.pop(service, None)

    def paused(self, paused: bool) -> None:
        self._state.pauses += paused and not self._state.paused
        self._state.paused = paused

    def why_not_live(self) -> str | None:
        """Past `max.poll.interval.ms` Kafka has given the partitions away, so a restart loses nothing."""
        allowed_ms = float(self._config.kafka.get("max.poll.interval.ms", _LIBRDKAFKA_POLL_INTERVAL_MS))
        silent_seconds = self._clock() - self._state.last_turn_at
        if silent_seconds * 1000 > allowed_ms:
            return f"the consumer loop has not turned for {silent_seconds:.0f} s"
        return None

    def why_not_ready(self) -> str | None:
        return self.why_not_live() if self._state.phase == "running" else self._state.phase

    def status(self) -> dict[str, Any]:
        return describe(self._config, self._state, self._clock())
