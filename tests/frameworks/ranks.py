"""Real processes in a gloo group, and what they run."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from numba.core.registry import cpu_target
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import headrace

_WAIT_SECONDS = 100

# Ranks are forked from a server that has done the slow imports and nothing else.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "torch._dynamo", "headrace.batches"])
cpu_target.target_context.refresh()  # Most of what Numba does before its first kernel.


class Rank:
    def __init__(self, *arguments):
        self._reports, sender = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_run, args=(sender, *arguments))
        self.process.start()
        sender.close()

    def take(self, count):
        return [self._next() for _ in range(count)]

    def _next(self):
        assert self._reports.poll(_WAIT_SECONDS), "the rank hangs"
        report, failure = self._reports.recv()
        assert not failure, failure
        return report

    def exit_code(self):
        self.process.join(_WAIT_SECONDS)
        return self.process.exitcode


@contextmanager
def running(program, inputs, *arguments):
    """A rank for each input, which reports what the generator `program(input, *arguments)` yields."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            Rank(f"file://{folder}/group", number, len(inputs), program, (each, *arguments))
            for number, each in enumerate(inputs)
        ]
        try:
            yield ranks
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError):
                    os.killpg(rank.process.pid, signal.SIGKILL)
                rank.process.kill()
                rank.process.join()


def reports(count, program, inputs, *arguments):
    with running(program, inputs, *arguments) as ranks:
        return [rank.take(count) for rank in ranks]


def _run(sender, meeting_place, rank, world_size, program, arguments):
    os.setpgid(0, 0)  # So that a kill takes the loader's workers too.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    multiprocessing.set_start_method("fork", force=True)  # For the loaders' workers.
    torch.set_num_threads(1)
    try:
        distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=world_size)
        for report in program(*arguments):
            sender.send((report, None))
        distributed.barrier()
    except Exception:
        sender.send((None, traceback.format_exc()))
        sys.exit(1)


def train(batches, workers, epochs, checkpoint=None, killed_at=None):
    """Yields the ids and the new weights of each step. Every step waits for all ranks, as DDP does.

    It resumes from the checkpoint if there is one, and saves it after every third step. `{rank}` in its path
    gives each rank a file of its own. Otherwise all load rank 0's.
    """
    torch.manual_seed(0)
    rank, model = distributed.get_rank(), DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = StatefulDataLoader(batches.to_torch(), batch_size=None, num_workers=workers)
    path, first_epoch, step = checkpoint and Path(checkpoint.format(rank=rank)), 0, 0
    if path and path.exists():
        first_epoch, step, weights, position = torch.load(path)
        model.load_state_dict(weights)
        loader.load_state_dict(position)
    for epoch in range(first_epoch, epochs):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch["id"][:, None] / 100) - 1).square().mean().backward()
            optimizer.step()
            step += 1
            if path and step % 3 == 0 and (rank == 0 or "{rank}" in checkpoint):
                torch.save([epoch, step, model.state_dict(), loader.state_dict()], path)
            yield batch["id"].tolist(), [each.item() for each in model.parameters()]
            if (rank, step) == (1, killed_at):
                os.killpg(os.getpid(), signal.SIGKILL)
    yield "end"


def read(readers, workers=0):
    """Yields an epoch's ids from each reader, or the text of its refusal."""
    for batches in readers:
        try:
            loader = DataLoader(batches.to_torch(), batch_size=None, num_workers=workers)
            yield [batch["id"].tolist() for batch in loader]
        except headrace.HeadraceError as error:
            yield str(error)


def read_what_was_made_too_early(dataset, start_method):
    workers = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    try:
        yield len(list(DataLoader(dataset, batch_size=None, **workers)))
    except headrace.HeadraceError as error:
        yield str(error)


def run_script(script, folder):
    """The group is made already, since torchrun would listen on every interface."""
    os.chdir(folder)
    distributed.init_process_group = distributed.destroy_process_group = lambda *_: None
    printed = []
    exec(script, {"print": lambda *words: printed.append(" ".join(map(str, words)))})
    yield printed
