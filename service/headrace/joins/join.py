"""One join: it follows its inputs and their features, and takes its partitions forward a step at a time."""

import logging
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import suppress
from pathlib import Path

from headrace.config import Config
from headrace.errors import Conflict
from headrace.features.row_time import MS_PER_SECOND
from headrace.joins.finish import Finish
from headrace.joins.inputs import InputDataset, Span
from headrace.joins.lacking import LackingTime
from headrace.joins.matching import Matcher, within_ms
from headrace.joins.partition import JoinPartition, WaitingRows
from headrace.joins.schema import JoinSchema, naming_join, with_time_of_rows
from headrace.joins.step import StepWriter
from headrace.joins.watermarks import Watermarks
from headrace.kafka.cluster import Cluster
from headrace.kafka.properties import group_id
from headrace.monitor.monitor import JoinMonitor
from headrace.monitor.state import JoinProgress, ShardStatus
from headrace.retry import Clock
from headrace.shards.log import paths
from headrace.shards.log.entry import Entry, unpack_statistics
from headrace.shards.writer.dataset import DatasetWriter
from headrace.steps.engine import Connection
from headrace.text import counted

# An entry that spans more than this many times `roll.age` is a backlog's, and is worth joining in parts.
_PATIENCE_PER_ROLL = 2

logger = logging.getLogger(__name__)


class Join:
    """For the joins' thread. After a failure, call `poll` before `advance`."""

    def __init__(
        self,
        name: str,
        config: Config,
        cluster: Cluster,
        monitor: JoinMonitor,
        folder: Path,
        clock: Clock,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """It blocks. `folder` is for temporary files, and `check` raises once the service is stopping."""
        self.name, self.config, self._service = name, config.joins[name], config
        self._monitor, self._folder, self._clock = monitor, folder, clock
        self._output = output = config.required_output()
        # Before the inputs, so that their features are at least as new as those that it has pinned.
        self._writer = DatasetWriter(
            output, name, with_time_of_rows(config, name), group_id(config), clock=clock
        )
        self._inputs = {each: InputDataset(each, config, check) for each in _all_inputs(config, name)}
        self._rows, self._joined = self._inputs[self.config.rows], InputDataset(name, config)
        self._watermarks = Watermarks(name, config, self._inputs, cluster, clock)
        self._partitions: dict[int, JoinPartition] = {}
        self._steps: StepWriter | None = None
        self._matchers: dict[str, Matcher] = {}
        self._versions: list[int] = []
        self._patience_ms = int(_PATIENCE_PER_ROLL * output.roll.age_seconds * MS_PER_SECOND)
        self._lacking = {
            each: LackingTime(source, self._watermarks.lateness_ms) for each, source in self._inputs.items()
        }
        self._is_finishing = False
        self._finish: Finish | None = None

    @property
    def has_finished(self) -> bool:
        """Inputs that have no features at the end of their topics leave nothing to do."""
        return self._finish.is_reached if self._finish else self._is_finishing

    @property
    def has_replayed_rows(self) -> bool:
        return self._rows.is_ready and paths.REPLAYED in self._rows.dataset.partitions

    @property
    def awaited_topics(self) -> list[str]:
        samples = self._watermarks.awaited
        return self._watermarks.behind(samples[-1]) if samples else []

    def close(self) -> None:
        self.keep_only(())
        for matcher in self._matchers.values():
            matcher.close()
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
        self.follow_inputs()
        if self._steps:
            for index in sorted(set(partitions) - self._partitions.keys()):
                self._partitions[index] = JoinPartition(index, self._rows, self._writer)
            if is_finishing and not self._finish:
                topic = self._service.root_topic(self.name)
                self._finish = Finish(topic, self._rows, self._joined, self._watermarks, self._clock)
            if not self._finish and any(map(self._needs_sample, self._partitions.values())):
                self._watermarks.sample()
            self._watermarks.check()
        self._is_finishing = is_finishing
        self._report(partitions)

    def advance(self, index: int, connection: Connection, check: Callable[[], None]) -> bool:
        """Join and commit the partition's next step. False if it has none just now."""
        if self._steps is None or (partition := self._partitions.get(index)) is None:
            return False
        try:
            patience_ms = 0 if self._finish else self._patience_ms
            step = partition.next_step(self._watermarks.readiness(index), self._output.roll, patience_ms)
            if step is None:
                return False
            lacking = {name: list(self._lacking_spans(name)) for name in self.config.labels}
            tally = self._steps.write(step, partition.open, connection, lacking, check)
            # Last of all. An erasure that comes after this finds the commit, or else fences it out.
            for source in self.config.inputs:
                self._inputs[source].check_not_erased()
            entry = partition.commit(step, tally.taken)
        except BaseException:
            self._partitions.pop(index).discard()
            raise
        self._monitor.matched(tally.joined, tally.matched)
        self._note_commit(entry)
        if self._finish:
            self._finish.note_step()
        return True

    def try_to_finish(self, read_topics: Container[str]) -> None:
        """Call it when no partition has a step. It does nothing unless the run is finishing."""
        if self._finish:
            self._finish.check(read_topics)

    def log_outcome(self) -> None:
        """Of all partitions, whoever has them."""
        logs = self._joined.dataset.partitions.values() if self._joined.is_ready else ()
        taken = sum(log.next_offset for log in logs)
        waiting = sum(map(self._waiting_in_log, self._rows.end_seqs() if self._rows.is_ready else ()))
        windows = "its window to close" if waiting == 1 else "their windows to close"
        cause = (self._finish.obstacle if self._finish else self._waits_for()) or windows
        waits = f"{waiting:,} still wait{'s' * (waiting == 1)}" + (f" for {cause}" if waiting else "")
        logger.info("%s: %s joined, and %s", self.name, counted(taken, "row"), waits)

    def _waiting_in_log(self, index: int) -> int:
        if self._joined.join_position(index).next_seq >= self._rows.end_seq(index):
            return 0
        log = self._joined.dataset.partitions.get(index) if self._joined.is_ready else None
        return max(0, WaitingRows(index, self._rows).end_row - (log.next_offset if log else 0))

    def _follow_features(self) -> None:
        if not all(each.is_ready for each in self._inputs.values()):
            return
        sources = [self._inputs[name] for name in self.config.inputs]
        if (versions := [each.dataset.position.features_version for each in sources]) == self._versions:
            return
        features, pinned = {each.name: each.features for each in sources}, self._writer.pinned
        schema = JoinSchema(self.name, self._service, features, pinned.features if pinned else None)
        with naming_join(self.name):
            stored = self._writer.pin(schema.to_pin(pinned, self._rows.dataset.id), dict)
        assert stored is not None
        self._renew_matchers(schema)
        self._steps = StepWriter(self.config, schema, stored.features, self._inputs, self._matchers)
        self._versions = versions
        self._monitor.adopted(stored.features, self._writer.features_version)
        count = counted(sum(not each.is_mask for each in stored.features), "feature")
        logger.info("%s: joining %s to %s", self.name, count, self._writer.location)

    def _renew_matchers(self, schema: JoinSchema) -> None:
        """A new one must read its dataset again, which for a lookup is all of it."""
        for name, config in self.config.others.items():
            old, wanted = self._matchers.get(name), schema.from_others[name]
            if old is None or not old.is_current(wanted):
                self._matchers[name] = Matcher(self._inputs[name], config, wanted, self._folder)
                if old:
                    old.close()

    def _needs_sample(self, partition: JoinPartition) -> bool:
        at_best = self._watermarks.readiness_at_best(partition.index)
        return partition.next_step(at_best, self._output.roll, self._patience_ms) is not None

    def _lacking_spans(self, name: str) -> Iterator[Span]:
        """A join lacks what its rows do, and the rows that it has dropped as unlabelled."""
        if name not in self._service.joins:
            yield from self._lacking[name].spans()
            return
        join = self._service.joins[name]
        yield from self._lacking[name].expired_spans()
        yield from self._lacking_spans(join.rows)
        for label, config in join.labels.items():
            for first_ms, last_ms in self._lacking_spans(label):
                yield Span(first_ms - within_ms(config), last_ms)

    def _waits_for(self) -> str | None:
        if unready := [name for name, source in self._inputs.items() if not source.is_ready]:
            return f"the features of {', '.join(unready)}"
        if not (samples := self._watermarks.awaited):
            return None
        if behind := self._watermarks.behind(samples[0]):
            return f"the dataset of {', '.join(behind)} to reach the end of its topic"
        return "the joins that it reads"

    def _backlog(self, partitions: Collection[int]) -> tuple[int, list[int]]:
        """The rows that wait, and when some partitions' next ones would be ready if nothing held them up."""
        wait_ms = self._watermarks.wait_ms
        if self._steps or not self._rows.is_ready:
            heads = [head for each in self._partitions.values() if (head := next(iter(each.waiting), None))]
            ready_ms = [max(each.last_due_ms + wait_ms, each.written_at_ms) for each in heads]
            return sum(each.waiting_rows for each in self._partitions.values()), ready_ms
        shards = [shard for each in partitions for shard in self._rows.partition_shards(each)]
        ready_ms = [self._rows.dataset.committed_at_ms(each) + wait_ms for each in shards[:1]]
        return sum(each.count for each in shards), ready_ms

    def _report(self, partitions: Collection[int]) -> None:
        waiting_rows, ready_ms = self._backlog(partitions)
        delay_seconds = max([0, *(self._clock.time() - each / MS_PER_SECOND for each in ready_ms)])
        labels = [source for name in self.config.labels if (source := self._inputs[name]).is_ready]
        dead_letters = {
            each.name: sum(file.count for file in each.dataset.dead_letter_files()) for each in labels
        }
        self._monitor.progress(JoinProgress(waiting_rows, delay_seconds, self._waits_for(), dead_letters))

    def _note_commit(self, entry: Entry) -> None:
        shards = [ShardStatus(each.path, each.count, each.size) for each in entry.shards]
        self._monitor.committed(shards, entry.skipped, entry.dead_letters.count if entry.dead_letters else 0)
        self._monitor.wrote(unpack_statistics(each.statistics) for each in entry.shards)
        records = counted(entry.records, "record")
        rows = counted(entry.next_offset - entry.first_offset, "row")
        logger.info("%s[%d]: committed %s, from %s", self.name, entry.partition, records, rows)


def _all_inputs(config: Config, name: str) -> list[str]:
    """With those of the joins among them."""
    direct = config.joins[name].inputs if name in config.joins else []
    return list(
        dict.fromkeys([*direct, *(each for source in direct for each in _all_inputs(config, source))])
    )
