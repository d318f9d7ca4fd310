"""A Reader's batches as a PyTorch IterableDataset, divided between ranks and a DataLoader's workers."""

import multiprocessing
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from headrace.errors import ConfigError, HeadraceError
from headrace.frameworks.torch_batches import torch_batches
from headrace.readers.loop_log import LoopLog, Restored
from headrace.readers.options import Worker
from headrace.readers.reader import Json, Reader, check_same_options, take_batches

_WHOLE = [0, 1]  # The `shard` with which a rank reads everything, whatever the others do.


def torch_dataset(reader: Reader) -> "TorchDataset":
    """Under torch.distributed this is a collective call, unless the reader has `shard=(0, 1)`."""
    stands_alone = reader.options()["shard"] == _WHOLE
    if not stands_alone and _world_size() > 1:
        _divide_between_ranks(reader)
    reader.loop_log = reader.loop_log or LoopLog()
    return TorchDataset(reader, None if stands_alone else _world_size())


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """Whole batches, for `DataLoader(dataset, batch_size=None)`. Each loop over it is the next epoch."""

    def __init__(self, reader: Reader, world_size: int | None) -> None:
        assert reader.loop_log
        self._reader, self._log = reader, reader.loop_log
        self._divided_for = world_size
        self._trainers_world_size = 1
        self._worker_loops = 0
        self._restored: Restored | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned cannot see the trainer's process group."""
        return vars(self) | {"_trainers_world_size": _world_size()}

    def __len__(self) -> int:
        # A state that workers have loaded may be for an earlier snapshot than the one opened here.
        for event in self._log.missed():
            if event.restored:
                self._reader.set_extent(event.restored.extent)
        if (count := self._reader.batch_count()) is None:
            raise TypeError(f"the batches of {self._reader.function} have no len()")
        return count

    def __iter__(self) -> Iterator[Any]:
        self._check_world_size()
        if (worker := get_worker_info()) is None:
            return self._loop_in_trainer()
        self._become_worker(worker)
        # A loader adds each worker's number to one seed. Persistent workers keep it from loop to loop.
        loop = f"{worker.seed - worker.id} {worker.num_workers} {self._worker_loops}"
        self._worker_loops += 1
        trainer = multiprocessing.parent_process()
        assert trainer and trainer.pid
        self._begin_loop(trainer.pid, loop)
        # The pass is never finished. Otherwise a state that is saved while other workers still have
        # batches would put this one in the next epoch.
        return take_batches(self._reader.start_pass(), partial(torch_batches, self._reader.selection))

    def state_dict(self) -> Json:
        """For torchdata's StatefulDataLoader, which calls it in each worker."""
        return self._reader.state() | {"num_workers": _num_workers()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For torchdata's StatefulDataLoader, which calls it in each worker."""
        reader, worker = self._reader, get_worker_info()
        theirs, ours = ({"num_workers": count} for count in (state.get("num_workers", 0), _num_workers()))
        check_same_options(theirs, ours, "load_state_dict: the state")
        if worker:
            self._become_worker(worker)
        reader.restore(state)
        if worker:
            self._restored = Restored(reader.extent(), reader.position(), reader.share.loader)

    def _loop_in_trainer(self) -> Iterator[Any]:
        """It begins at the first `next`, since a StatefulDataLoader makes iterators that it never uses."""
        self._begin_loop(os.getpid(), "trainer")
        yield from self._reader.batches(partial(torch_batches, self._reader.selection))

    def _become_worker(self, worker: Any) -> None:
        if self._reader.no_workers_reason:
            raise ConfigError(f"to_torch: {self._reader.no_workers_reason}")
        self._reader.loop_log = None  # This copy's position is exact, and what it loads is not the trainer's.
        self._reader.divide(self._reader.share._replace(loader=Worker(worker.id, worker.num_workers)))

    def _begin_loop(self, trainer: int, loop: str) -> None:
        """Bring the reader to where the loops in other processes have left off."""
        reader, share = self._reader, self._reader.share
        restored, self._restored = self._restored, None
        missed = self._log.add(trainer, loop, share.loader.number, restored)
        for event in [] if restored else missed:
            if event.restored:
                reader.set_extent(event.restored.extent)
                reader.set_position(event.restored.position)
            if event.loop:
                reader.divide(share._replace(loader=event.restored.loader) if event.restored else share)
                reader.start_pass().finish()
                reader.divide(share)

    def _check_world_size(self) -> None:
        world_size = max(_world_size(), self._trainers_world_size)
        if self._divided_for is not None and world_size > self._divided_for:
            raise ConfigError(
                f"to_torch() was called before init_process_group(), so the batches are not divided between "
                f"the {world_size} ranks. Call it afterwards, or pass shard=(0, 1) to read everything here"
            )


def _num_workers() -> int:
    worker = get_worker_info()
    return int(worker.num_workers) if worker else 0


def _world_size() -> int:
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_distributed else 1


def _divide_between_ranks(reader: Reader) -> None:
    """Every rank takes rank 0's extent. If one cannot, all raise, so that none waits for the others."""
    facts = _from_every_rank((reader.options(), reader.extent(), reader.rows_done()))
    options, extents, rows_done = zip(*facts, strict=True)
    _check_shards([each["shard"] for each in options])
    rank, refusal = Worker(distributed.get_rank(), _world_size()), None
    try:
        check_same_options(
            options[0] | {"shard": None}, reader.options() | {"shard": None}, "rank 0's reader"
        )
        reader.set_extent(extents[0])
        if reader.options()["shard"] is None:
            reader.divide(reader.share._replace(rank=rank))
    except HeadraceError as error:
        kind = ConfigError if isinstance(error, ConfigError) else HeadraceError
        refusal = kind(f"to_torch, on rank {rank.number}: {error}")
    if refusals := list(filter(None, _from_every_rank(refusal))):
        raise refusals[0]
    if len(set(rows_done)) > 1:
        raise ConfigError(
            "to_torch: the ranks would start at different steps. Load a state from one step on every rank"
        )


def _check_shards(shards: list[list[int] | None]) -> None:
    """Ranks may share a `shard`, as those that hold one model between them do, if each shard has a rank."""
    if not (chosen := [shard for shard in shards if shard]):
        return
    indexes, counts = map(set, zip(*chosen, strict=True))
    if len(chosen) < len(shards) or len(counts) > 1 or len(indexes) < min(len(shards), *counts):
        given = ", ".join(str(shard and tuple(shard)) for shard in shards)
        raise ConfigError(
            f"to_torch: the ranks have shard={given}. Leave `shard` out, or give each rank its own index "
            "and the same count"
        )


def _from_every_rank(value: Any) -> list[Any]:
    values = [None] * _world_size()
    distributed.all_gather_object(values, value)
    return values
