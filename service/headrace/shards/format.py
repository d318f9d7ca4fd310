"""What a dataset's writer and its readers ask of a file format."""

from collections.abc import Callable, Generator, Sequence
from typing import BinaryIO, Protocol, TypeVar

from headrace.config import Compression
from headrace.features.batch import Batch
from headrace.features.feature import FeatureSet
from headrace.kernels.jit import Ints

Buffer = bytes | memoryview

RECENT_LAYOUTS = 3
"""How many a ShardFormat stays ready for. Batches of old and new features alternate after a change."""


class ScratchFile(Protocol):
    """A local file that is never committed. What a crash leaves of it is cleaned up."""

    def append(self, data: Buffer) -> None: ...
    def read(self) -> bytes: ...
    def delete(self) -> None: ...


class ShardStream(Protocol):
    """The format's state for one open shard. A topic may have thousands, so it holds little."""

    @property
    def pending_bytes(self) -> int:
        """About what the rows that it holds back will add to the file."""

    @property
    def is_full(self) -> bool:
        """It should be finished, whatever the file's size, to free memory."""

    def end_piece(self) -> int:
        """In a merged file, return where the next piece starts. Call it before the first one too."""

    def finish(self) -> None:
        """Append whatever ends the file."""

    def abandon(self) -> None:
        """Any thread may call it."""


_Stream = TypeVar("_Stream", bound=ShardStream)


class ShardFormat(Protocol[_Stream]):
    """One for each topic, used by the loop's thread alone. It knows nothing of stores or of the log."""

    @property
    def suffix(self) -> str:
        """Of a shard's name."""

    def open(self, append: Callable[[Buffer], None], new_scratch: Callable[[], ScratchFile]) -> _Stream:
        """Start a shard whose bytes go to `append`."""

    def write(self, batch: Batch, parts: Sequence[tuple[_Stream, Ints]]) -> int:
        """Add rows of one batch to several shards. Return their size in bytes, before compression.

        Batches may differ in their features, but all those of one shard have the same.
        """


class ShardReader(Protocol):
    """Reads chosen features from the shards of one features version. One thread uses it at a time."""

    def __init__(self, stored: FeatureSet, wanted: FeatureSet, compression: Compression) -> None:
        """`wanted` is part of `stored`, perhaps in another order. It has the masks around its features."""

    def read(
        self, file: BinaryIO, name: str, skip: int = 0, span: range | None = None
    ) -> Generator[Batch, None, None]:
        """Yield the rows after the first `skip`, a few MiB at a time.

        With `span`, the shard is that piece of a merged file, which may be kept for its other pieces.
        Every batch has the layout of `wanted`. Raises DamagedFile, with `name` in its text.
        """
