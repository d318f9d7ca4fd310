"""What the stored and the live reader have in common: passes, saved state, and shares of the work."""

import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import ReaderSchema
from headrace.readers import versioned
from headrace.readers.batcher import BatchSlices, ReadyBatches
from headrace.readers.loop_log import LoopLog, Restored
from headrace.readers.options import Selection, Worker
from headrace.readers.read_ahead import read_ahead

Json = dict[str, Any]

_Batch = TypeVar("_Batch")

_STATE_VERSION = 1
_MAX_SHOWN_CHARACTERS = 200


class Share(NamedTuple):
    """The part of a reader's batches that one process reads, when a framework runs several."""

    rank: Worker = Worker()
    """Among processes that train in lock step. Each must get equally many batches."""
    loader: Worker = Worker()
    """Among the processes that load batches for one rank. It takes from them in turn."""


class Pass(Protocol):
    """One epoch, or what is left of it."""

    def read(self) -> Generator[ReadyBatches, None, None]:
        """Runs on any one thread. While it waits it yields empty lists, so that it can be stopped."""

    def advance(self) -> None:
        """The consumer has taken one more batch."""

    def finish(self) -> None:
        """The consumer has seen the end, so the position is now the start of the next epoch."""


class Reader(ABC):
    """Reads batches, epoch after epoch. It can be pickled, and a copy goes on from the same position.

    Its batches hold at least the selected features and the masks around them.
    """

    function: ClassVar[str]
    """The public function that makes it, which is also the kind of its state."""
    schema: ReaderSchema
    selection: Selection
    share = Share()
    no_state_reason: str | None = None
    """Set by an adapter that reads where the position cannot follow, so that no stale state is saved."""
    no_workers_reason: str | None = None
    """Set by a reader whose copies cannot safely be read in a loader's worker processes."""
    loop_log: LoopLog | None = None
    """Set by an adapter whose worker processes read copies of this reader."""

    @abstractmethod
    def start_pass(self) -> Pass:
        """Begin the next epoch, or the rest of a restored one. It reads nothing, so it can skip an epoch.

        From here on, an earlier pass no longer moves the position.
        """

    @abstractmethod
    def batch_count(self) -> int | None:
        """The number of batches in a whole epoch of this share, if that is known."""

    @abstractmethod
    def rows_done(self) -> int:
        """How many rows of its epoch the next pass leaves out. Ranks in lock step must agree on it."""

    @abstractmethod
    def divide(self, share: Share) -> None:
        """Read only this share from now on. Raises ConfigError if that cannot be done safely."""

    @abstractmethod
    def options(self) -> Json:
        """All that the caller chose and that decides the batches, by the names that the caller knows."""

    @abstractmethod
    def extent(self) -> Json:
        """What the reader fixed by itself when it was opened, such as the end of the data or a seed."""

    @abstractmethod
    def set_extent(self, extent: Json) -> None:
        """Take over the extent of a reader that has the same options, whatever its `shard`."""

    @abstractmethod
    def position(self) -> Json:
        """The place after the last batch that was taken, and the share that it is a place in."""

    @abstractmethod
    def set_position(self, position: Json) -> None:
        """The next pass starts here. If it is in another share, `divide` or that pass refuses it."""

    def batches(self, convert: Callable[[BatchSlices], list[_Batch]]) -> Generator[_Batch, None, None]:
        """One pass, which another thread reads and converts ahead. The position follows what is yielded."""
        current, self.no_state_reason = self.start_pass(), None
        yield from take_batches(current, convert)
        current.finish()

    def read_untracked(self) -> Generator[ReadyBatches, None, None]:
        """One pass, for a consumer that cannot say which batches it has used."""
        return self.start_pass().read()

    def state(self) -> Json:
        if self.no_state_reason:
            raise HeadraceError(f"state_dict: {self.no_state_reason}")
        if self.loop_log and self.loop_log.missed():
            raise HeadraceError(
                "state_dict: a DataLoader's workers have read the batches, so the position is not known "
                "here. Save the state of torchdata's StatefulDataLoader instead, or use num_workers=0"
            )
        fields = {"options": self.options(), "extent": self.extent(), "position": self.position()}
        return versioned.as_dict(self._state_kind, _STATE_VERSION, fields)

    def restore(self, state: Mapping[str, Any]) -> None:
        with versioned.checked(self._state_kind, _STATE_VERSION, state, "load_state_dict") as fields:
            check_same_options(fields["options"], self.options(), "load_state_dict: the state")
            self._move_to(fields["extent"], fields["position"])
        self.no_state_reason = None
        if self.loop_log:  # For persistent workers, whose copies are older.
            self.loop_log.add(os.getpid(), None, 0, Restored(self.extent(), self.position(), Worker()))

    def _move_to(self, extent: Json, position: Json) -> None:
        self.set_extent(extent)
        self.set_position(position)

    @property
    def _state_kind(self) -> str:
        return f"state of {self.function}"


def take_batches(
    current: Pass, convert: Callable[[BatchSlices], list[_Batch]]
) -> Generator[_Batch, None, None]:
    """As `Reader.batches`, for a pass that has begun. It does not finish the pass."""
    with closing(read_ahead(_converted(current, convert))) as groups:
        for group in groups:
            for batch in group:
                current.advance()
                yield batch


def check_same_options(theirs: Json, ours: Json, whose: str) -> None:
    """An option that one side lacks is None, so a later release can add one."""
    for name in ours | theirs:
        if (their := theirs.get(name)) != (our := ours.get(name)):
            raise ConfigError(f"{whose} is for {name}={_brief(their)}, and this reader has {_brief(our)}")


def _brief(value: Any) -> str:
    return textwrap.shorten(repr(value), _MAX_SHOWN_CHARACTERS)


def _converted(
    current: Pass, convert: Callable[[BatchSlices], list[_Batch]]
) -> Generator[list[_Batch], None, None]:
    with closing(current.read()) as groups:
        for ready in groups:
            yield [batch for slices in ready for batch in convert(slices)]
