"""Where a bounded run of a join ends: when its log has every row whose window had closed."""

from collections.abc import Container

from headrace.joins.inputs import InputDataset
from headrace.joins.partition import WaitingRows
from headrace.joins.plan import Readiness, has_joined_all
from headrace.joins.watermarks import Sample, Watermarks
from headrace.retry import Clock

_TRANSACTION_WAIT_SECONDS = 10
_RESAMPLE_SECONDS = 3


class Finish:
    """It goes by the logs of all partitions, since a replica may not have been given its share yet."""

    def __init__(
        self, topic: str, rows: InputDataset, joined: InputDataset, watermarks: Watermarks, clock: Clock
    ) -> None:
        """`topic` is the one whose partitions the replicas share out."""
        self._topic, self._rows, self._joined = topic, rows, joined
        self._watermarks, self._clock = watermarks, clock
        self._goals = {index: watermarks.readiness_at_best(index) for index in rows.end_seqs()}
        self._waiting = {index: WaitingRows(index, rows) for index in self._goals}
        self._begun_at = self._active_at = clock.monotonic()
        self._sample: Sample | None = None if self._are_goals_met() else watermarks.sample()
        self.is_reached = self._sample is None
        self.obstacle: str | None = None
        """What it has given up waiting for."""

    def note_step(self) -> None:
        self._active_at = self._clock.monotonic()

    def check(self, read_topics: Container[str]) -> None:
        """Call it when this replica has no step to take. `read_topics` are open, and have not stopped."""
        if self._sample and not self.is_reached:
            self.is_reached = self._is_over(self._sample, read_topics)
        # Another replica may have begun later, and so be waiting for more of this one's rows or labels.
        if self._clock.monotonic() - self._active_at > _RESAMPLE_SECONDS:
            self._watermarks.sample()
            self._active_at = self._clock.monotonic()

    def _is_over(self, sample: Sample, read_topics: Container[str]) -> bool:
        if not self._watermarks.behind(sample):
            self._lower_goals()
        if self._are_goals_met():
            return True
        self.obstacle = self._find_obstacle(sample, read_topics)
        return self.obstacle is not None

    def _find_obstacle(self, sample: Sample, read_topics: Container[str]) -> str | None:
        needed = dict.fromkeys([self._topic, *self._watermarks.behind(sample)])
        if unread := [name for name in needed if name not in read_topics]:
            return f"the topic {', '.join(unread)}, which is not being read"
        has_waited = self._clock.monotonic() - self._begun_at > _TRANSACTION_WAIT_SECONDS
        if has_waited and (held := self._watermarks.held_by_transactions(sample)):
            return f"an open transaction on {', '.join(held)} to end"
        return None

    def _lower_goals(self) -> None:
        """A join that this one reads has windows of its own, which may still be open."""
        for index, goal in self._goals.items():
            self._goals[index] = Readiness(*map(min, goal, self._watermarks.readiness(index)))

    def _are_goals_met(self) -> bool:
        self._joined.refresh()
        return all(map(self._is_goal_met, self._goals))

    def _is_goal_met(self, index: int) -> bool:
        waiting, position = self._waiting[index], self._joined.join_position(index)
        waiting.move_to(position)
        # Once `lateness` is raised, a partition can do nothing until time has caught up with its cutoff.
        if position.is_open and position.cutoff_ms > self._watermarks.readiness_at_best(index).closed_ms:
            return True
        return has_joined_all(position, waiting, self._goals[index])
