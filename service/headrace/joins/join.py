"""One join: it follows its inputs and their features, and takes its partitions forward a step at a time."""

import logging
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import suppress
from pathlib import Path

from headrace.config import Config
from headrace.errors import Conflict
from headrace.features.row_time import MS_PER_SECOND
from headrace.joins.inputs import InputDataset, Span
from headrace.joins.lacking import LackingTime
from headrace.joins.matching import within_ms
from headrace.joins.partition import JoinPartition
from headrace.joins.schema import JoinSchema, naming_join, with_time_of_rows
from headrace.joins.step import StepWriter
from headrace.joins.watermarks import NEWEST, OLDEST, Watermarks
from headrace.kafka.cluster import Cluster
from headrace.kafka.properties import group_id
from headrace.monitor.monitor import JoinMonitor
from headrace.monitor.state import JoinProgress, ShardStatus
from headrace.retry import Clock
from headrace.shards.log.entry import Entry
from headrace.shards.writer.dataset import DatasetWriter
from headrace.steps.engine import Connection
from headrace.text import counted

# An entry that spans more than this many times `roll.age` is a backlog's, and is worth joining in parts.
_PATIENCE_PER_ROLL = 2
_TRANSACTION_WAIT_SECONDS = 10

logger = logging.getLogger(__name__)


class Join:
    """For the joins' thread. After a failure, call `poll` before `advance`."""

    def __init__(
        self, name: str, config: Config, cluster: Cluster, monitor: JoinMonitor, folder: Path, clock: Clock
    ) -> None:
        """It blocks. `folder` is for temporary files."""
        self.name, self.config, self._service = name, config.joins[name], config
        self._monitor, self._folder, self._clock = monitor, folder, clock
        self._output = output = config.required_output()
        # Before the inputs, so that their features are at least as new as those that it has pinned.
        self._writer = DatasetWriter(
            output, name, with_time_of_rows(config, name), group_id(config), clock=clock
        )
        self._inputs = {each: InputDataset(each, config) for each in _all_inputs(config, name)}
        self._rows = self._inputs[self.config.rows]
        self._lacking = {each: LackingTime(source) for each, source in self._inputs.items()}
        self.watermarks = Watermarks(name, config, self._inputs, cluster, clock)
        self._partitions: dict[int, JoinPartition] = {}
        self._steps: StepWriter | None = None
        self._versions: list[int] = []
        self._patience_ms = int(_PATIENCE_PER_ROLL * output.roll.age_seconds * MS_PER_SECOND)
        self._is_finishing = False
        self._last_sampled_at: float | None = None
        """When a run that is finishing took its one sample."""

    def close(self) -> None:
        self.keep_only(())
        if self._steps:
            self._steps.close()
        self._writer.close()

    def keep_only(self, partitions: Container[int]) -> None:
        for index in [each for each in self._partitions if each not in partitions]:
            self._partitions.pop(index).discard()

    def follow_inputs(self) -> None:
        """Raises ConfigError if the join does not fit their features."""
        while True:
            for source in self._inputs.values():
                source.refresh()
            with suppress(Conflict):
                return self._follow_features()

    def poll(self, partitions: Collection[int], is_finishing: bool) -> None:
        """See what the inputs have gained, and how far that lets the rows be joined."""
        self._is_finishing = is_finishing
        self.follow_inputs()
        if self._steps:
            for index in sorted(set(partitions) - self._partitions.keys()):
                self._partitions[index] = JoinPartition(index, self._rows, self._writer)
            if self._last_sampled_at is None and any(map(self._needs_sample, self._partitions.values())):
                self.watermarks.sample()
                self._last_sampled_at = self._clock.monotonic() if is_finishing else None
            self.watermarks.check()
        self._report(partitions)

    def advance(self, index: int, connection: Connection, check: Callable[[], None]) -> bool:
        """Join and commit the partition's next step. False if it has none just now."""
        if self._steps is None or (partition := self._partitions.get(index)) is None:
            return False
        try:
            step = partition.next_step(self.watermarks.readiness(index), self._output.roll, self._patience())
            if step is None:
                return False
            lacking = {name: list(self._lacking_spans(name)) for name in self.config.labels}
            tally = self._steps.write(step, partition.open, connection, lacking, check)
            entry = partition.commit(step, tally.taken)
        except BaseException:
            self._partitions.pop(index).discard()
            raise
        self._monitor.matched(tally.joined, tally.matched)
        self._note_commit(entry)
        return True

    def can_expect_more(self, stopped_topics: Container[str]) -> bool:
        """In a run that is finishing, whether the other datasets may yet reach the last sample."""
        behind = self.watermarks.behind(NEWEST)
        if self._last_sampled_at is None or not behind or any(name in stopped_topics for name in behind):
            return False
        has_waited = self._clock.monotonic() - self._last_sampled_at > _TRANSACTION_WAIT_SECONDS
        return not (has_waited and self.watermarks.held_by_transactions())

    def log_outcome(self) -> None:
        """Of all partitions, whoever has them."""
        joined, rows = InputDataset(self.name, self._service), self._rows
        joined.refresh()
        taken = sum(log.next_offset for log in joined.dataset.partitions.values()) if joined.is_ready else 0
        waiting = max(0, sum(shard.count for shard in rows.shards) - taken)
        cause = self._waits_for() or "their windows to close"
        waits = f"{waiting:,} still wait{'s' * (waiting == 1)}" + (f" for {cause}" if waiting else "")
        logger.info("%s: %s joined, and %s", self.name, counted(taken, "row"), waits)

    def _follow_features(self) -> None:
        sources = [self._inputs[name] for name in self.config.inputs]
        if not all(each.is_ready for each in sources):
            return
        if (versions := [each.dataset.position.features_version for each in sources]) == self._versions:
            return
        features, pinned = {each.name: each.features for each in sources}, self._writer.pinned
        schema = JoinSchema(self.name, self._service, features, pinned.features if pinned else None)
        with naming_join(self.name):
            stored = self._writer.pin(schema.to_pin(pinned, self._rows.dataset.id), dict)
        assert stored is not None
        steps, self._steps = (
            self._steps,
            StepWriter(self.config, schema, stored.features, self._inputs, self._folder),
        )
        if steps:
            steps.close()
        self._versions = versions
        self._monitor.adopted(stored.features, self._writer.features_version)
        count = counted(sum(not each.is_mask for each in stored.features), "feature")
        logger.info("%s: joining %s to %s", self.name, count, self._writer.location)

    def _patience(self) -> int:
        return 0 if self._is_finishing else self._patience_ms

    def _needs_sample(self, partition: JoinPartition) -> bool:
        at_best = self.watermarks.readiness_at_best(partition.index)
        return partition.next_step(at_best, self._output.roll, self._patience()) is not None

    def _lacking_spans(self, name: str) -> Iterator[Span]:
        """A join lacks what its rows do, and the rows that it has dropped as unlabelled."""
        if name not in self._service.joins:
            yield from self._lacking[name].spans()
            return
        join = self._service.joins[name]
        yield from self._lacking_spans(join.rows)
        for label, config in join.labels.items():
            for first_ms, last_ms in self._lacking_spans(label):
                yield Span(first_ms - within_ms(config), last_ms)

    def _waits_for(self) -> str | None:
        if unready := [name for name in self.config.inputs if not self._inputs[name].is_ready]:
            return f"the features of {', '.join(unready)}"
        if behind := self.watermarks.behind(OLDEST):
            return f"the dataset of {', '.join(behind)} to reach the end of its topic"
        return "the joins that it reads" if self.watermarks.is_awaiting_data else None

    def _report(self, partitions: Collection[int]) -> None:
        waiting_rows = sum(each.waiting_rows for each in self._partitions.values())
        heads = [head for each in self._partitions.values() if (head := next(each.waiting(), None))]
        ready_ms = [max(each.last_due_ms + self.watermarks.wait_ms, each.written_at_ms) for each in heads]
        if self._steps is None and self._rows.is_ready:
            firsts = [shards[0] for each in partitions if (shards := self._rows.partition_shards(each))]
            written_ms = [
                self._rows.dataset.entry(each.partition, each.seq).written_at_ms for each in firsts[:1]
            ]
            ready_ms = [each + self.watermarks.wait_ms for each in written_ms]
            waiting_rows = sum(shard.count for shard in self._rows.shards if shard.partition in partitions)
        delay_seconds = max([0, *(self._clock.time() - each / MS_PER_SECOND for each in ready_ms)])
        labels = [source for name in self.config.labels if (source := self._inputs[name]).is_ready]
        dead_letters = {
            each.name: sum(file.count for file in each.dataset.dead_letter_files()) for each in labels
        }
        self._monitor.progress(JoinProgress(waiting_rows, delay_seconds, self._waits_for(), dead_letters))

    def _note_commit(self, entry: Entry) -> None:
        shards = [ShardStatus(each.path, each.count, each.size) for each in entry.shards]
        self._monitor.committed(shards, entry.skipped, entry.dead_letters.count if entry.dead_letters else 0)
        rows = counted(entry.next_offset - entry.first_offset, "row")
        logger.info(
            "%s[%d]: committed %s, from %s",
            self.name,
            entry.partition,
            counted(entry.records, "record"),
            rows,
        )


def _all_inputs(config: Config, name: str) -> list[str]:
    """With those of the joins among them."""
    direct = config.joins[name].inputs if name in config.joins else []
    return list(
        dict.fromkeys([*direct, *(each for source in direct for each in _all_inputs(config, source))])
    )
