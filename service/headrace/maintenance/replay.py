"""Decodes a topic's dead letters again. One change adds the good ones as rows and takes them out."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from headrace.chunked.assembler import Assembler
from headrace.chunked.envelope import HEADER, parse_header
from headrace.chunked.state import ChunkState
from headrace.config import Config, TopicConfig
from headrace.decode.registry import open_registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.errors import Conflict, Fault, Reason
from headrace.features.batch import Decoded
from headrace.features.feature import ReaderSchema
from headrace.kafka.properties import group_id
from headrace.maintenance.commit import Changer
from headrace.maintenance.pending import PendingChange, in_changes
from headrace.maintenance.rewrite import rewrite_dead_letters
from headrace.messages import Messages, last_header
from headrace.pipeline.proposal import propose_for
from headrace.retry import OutageTimeout, Retry
from headrace.shards.dataset import Dataset, read_history
from headrace.shards.log import paths
from headrace.shards.log.dead_letter import DeadLetter, as_messages, in_batches
from headrace.shards.log.entry import DeadLetterFile
from headrace.shards.writer.dataset import DatasetWriter
from headrace.shards.writer.pending import PendingRange, RangePosition
from headrace.text import printable

_Result = TypeVar("_Result")
_Group = tuple[int, str]
"""A chunked message, by its partition and its fingerprint."""

_OUTAGE_SECONDS = 60
_STORED_PER_BYTE = 2  # A value is stored in base64, and among other letters.


@dataclass
class Replayed:
    letters: int = 0
    """Those that are dead letters no longer."""
    records: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows, by the step that dropped them."""
    remaining: Counter[str] = field(default_factory=Counter)
    """By reason."""


class _Outcome:
    """What has become of one message. All the pieces of a chunked one share it."""

    __slots__ = ("fault", "is_good")

    def __init__(self) -> None:
        self.is_good = False
        self.fault: Fault | None = None


class _Message(NamedTuple):
    letter: DeadLetter
    outcome: _Outcome


class _NewFeatures(Exception):
    """All the rows of a change have one features version, so it starts again."""


class Replay:
    def __init__(self, changer: Changer, config: Config, topic: str) -> None:
        self._changer, self._topic, self._config = changer, topic, config.topic(topic)
        read_history(changer.store)
        uses_registry = any(each.uses_registry for each in self._config.parts)
        self._registry = open_registry(config) if uses_registry else None
        self._decoder = TopicDecoder(topic, self._config, self._registry, may_extend=True)
        self._writer = DatasetWriter(
            config.required_output(), topic, self._config, group_id(config), changer.store
        )
        self._result = Replayed()
        self._done: set[str] = set()
        self._replayed_groups: set[_Group] = set()
        self._is_ready = False
        self._waiting, self._files_total = deque[DeadLetterFile](), 0

    def run(self) -> Replayed:
        self._changer.run(self._replay_all)
        self._changer.tidy()
        return self._result

    def _replay_all(self, view: Dataset) -> None:
        """A chunked message whose pieces fell to two changes has another chance, while others merge."""
        while True:
            kept, groups_before = view.kept(view.dead_letter_files()), len(self._replayed_groups)
            files = [
                each for each in kept if not (each.path in self._done or each.path in self._changer.problems)
            ]
            if files and not self._is_ready:
                self._start()
            self._waiting, self._files_total = deque(files), len(files)
            while self._waiting:
                some = next(in_changes(self._waiting, lambda file: [file]))
                self._replay_files(view, [self._waiting.popleft() for _ in some])
            view = self._changer.view()
            if len(self._replayed_groups) == groups_before:
                break
            self._done.clear()
        for file in view.kept(view.dead_letter_files()):
            self._result.remaining.update(file.reasons)

    def _start(self) -> None:
        if self._registry:
            self._registry.ping()
        self._pin_schema()
        self._is_ready = True

    def _replay_files(self, view: Dataset, files: list[DeadLetterFile]) -> None:
        while True:
            outcomes: dict[str, list[_Outcome]] = {}
            with suppress(_NewFeatures), self._changer.change("replay") as pending:
                groups = _ChunkGroups(self._config, self._replayed_groups)
                rows = self._write_rows(pending, self._messages(view, files, groups, outcomes))
                for file in files:
                    self._update_letters(view, pending, file, outcomes[file.path])
                break
        self._result.letters += sum(each.is_good for some in outcomes.values() for each in some)
        self._result.records += rows.records
        self._result.dropped += rows.skipped
        self._replayed_groups |= groups.good
        self._done.update(outcomes, pending.dead_letter_paths)

    def _messages(
        self,
        view: Dataset,
        files: list[DeadLetterFile],
        groups: "_ChunkGroups",
        outcomes: dict[str, list[_Outcome]],
    ) -> Iterator[_Message]:
        """Each whole message. It gives every letter its place in `outcomes`."""
        done = self._files_total - len(self._waiting) - len(files)
        for number, file in enumerate(self._with_rest_of_chunks(files, groups), done + 1):
            own = outcomes[file.path] = []
            with self._changer.reading(file):
                for letter in view.dead_letters(file):
                    is_piece = any(header.name == HEADER for header in letter.headers)
                    outcome, whole = groups.add(letter) if is_piece else (_Outcome(), letter)
                    own.append(outcome)
                    if whole:
                        yield _Message(whole, outcome)
            self._changer.progress("Decoding dead letters", number, self._files_total)

    def _with_rest_of_chunks(
        self, files: list[DeadLetterFile], groups: "_ChunkGroups"
    ) -> Iterator[DeadLetterFile]:
        """The files, and then those that may complete their messages, which it adds to them."""
        yield from files
        unfinished, room_bytes = groups.unfinished, _STORED_PER_BYTE * self._config.chunks.pending_size
        while self._waiting and room_bytes > 0:
            if all(
                partition != self._waiting[0].partition for partition, _ in unfinished & groups.unfinished
            ):
                return
            files.append(file := self._waiting.popleft())
            room_bytes -= file.size
            yield file

    def _write_rows(self, pending: PendingChange, messages: Iterable[_Message]) -> PendingRange:
        position = RangePosition(paths.FOR_CHANGES, 0, pending.number, 0, ChunkState())
        rows = self._writer.begin_at(position)
        try:
            for batch in in_batches(messages, lambda message: message.letter):
                self._write_batch(
                    rows, as_messages([each.letter for each in batch]), [each.outcome for each in batch]
                )
            rows.roll()
        except BaseException:
            rows.discard()
            raise
        for shard in rows.shards.values():
            assert rows.features_version is not None
            pending.add_replayed(pending.adopt(shard.file), shard.describe(rows.features_version))
        return rows

    def _write_batch(self, rows: PendingRange, messages: Messages, outcomes: list[_Outcome]) -> None:
        done = 0
        while done < len(messages):
            decoded, written = self._decode(messages[done:]), 0
            while len(decoded.batch) and written < len(decoded.messages):
                written = rows.write_rows(decoded, written, len(decoded.messages))
            for step, dropped in decoded.dropped.items():
                rows.count_skipped(step, len(dropped))
            for index, outcome in enumerate(outcomes[done : done + len(decoded.messages)]):
                outcome.fault = decoded.faults.get(index)
                outcome.is_good = outcome.fault is None
            done += len(decoded.messages)

    def _decode(self, messages: Messages) -> Decoded:
        """A prefix of the messages."""
        if self._decoder.reader is None:
            self._pin_schema(messages)
        try:
            return self._retry(partial(self._decoder.decode, messages))
        except SchemaOutgrown as outgrown:
            try:
                self._pin(outgrown.proposed)
            except Conflict:
                self._pin_schema()
            raise _NewFeatures from None

    def _update_letters(
        self, view: Dataset, pending: PendingChange, file: DeadLetterFile, outcomes: list[_Outcome]
    ) -> None:
        def left() -> Iterator[tuple[DeadLetter, DeadLetter]]:
            for letter, outcome in zip(view.dead_letters(file), outcomes, strict=True):
                if not outcome.is_good:
                    yield letter, _with_fault(letter, outcome.fault)

        with self._changer.reading(file):
            if any(each.is_good for each in outcomes) or any(old != new for old, new in left()):
                rewrite_dead_letters(pending, file, (new for _, new in left()))

    def _pin_schema(self, messages: Messages | None = None) -> None:
        while True:
            with suppress(Conflict):
                return self._pin(self._retry(partial(propose_for, self._writer, self._decoder, messages)))

    def _pin(self, proposed: ReaderSchema | None) -> None:
        if reader := self._writer.pin(proposed, dict):
            self._decoder.adopt(reader)

    def _retry(self, attempt: Callable[[], _Result]) -> _Result:
        retry = Retry(attempt, OutageTimeout(self._topic, _OUTAGE_SECONDS))
        while not retry.try_once():
            time.sleep(retry.backoff.seconds_left)
        return retry.result


class _ChunkGroups:
    """Puts together the dead letters that are pieces of one message."""

    def __init__(self, config: TopicConfig, replayed: Container[_Group]) -> None:
        """A further piece of a message that has been `replayed` is a producer's repeat."""
        self._replayed = replayed
        self._assemblers = defaultdict[int, Assembler](partial(Assembler, config, time.time))
        self._outcomes = defaultdict[_Group, _Outcome](_Outcome)
        self._merged: set[_Group] = set()

    @property
    def good(self) -> set[_Group]:
        return {group for group in self._merged if self._outcomes[group].is_good}

    @property
    def unfinished(self) -> set[_Group]:
        return self._outcomes.keys() - self._merged

    def add(self, letter: DeadLetter) -> tuple[_Outcome, DeadLetter | None]:
        """Return the piece's outcome, and the whole message if this completes it."""
        piece = as_messages([letter])
        header = last_header(piece.headers[0], HEADER)
        if header is None:
            return _Outcome(), letter
        try:
            group = letter.partition, parse_header(header)[0].fingerprint
        except Fault:
            return _Outcome(), None
        outcome = self._outcomes[group]
        if group in self._replayed:
            outcome.is_good = True
            self._merged.add(group)
        if group in self._merged:
            return outcome, None
        step = self._assemblers[letter.partition].add(piece, header)
        if step.bad and step.bad.faults[0].reason != Reason.INCOMPLETE_CHUNKS:
            outcome.fault = step.bad.faults[0]
        if not step.messages:
            return outcome, None
        self._merged.add(group)
        headers = [each for each in letter.headers if each.name != HEADER]
        return outcome, replace(letter, value=step.messages.data, headers=headers)


def _with_fault(letter: DeadLetter, fault: Fault | None) -> DeadLetter:
    return replace(letter, reason=fault.reason.value, detail=printable(fault.detail)) if fault else letter
