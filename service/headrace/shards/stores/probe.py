"""Races create-if-absent, on which every commit rests. Some S3 look-alikes accept it and ignore it."""

import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.shards.stores.store import Store

# A store may queue rivals behind a lock: SeaweedFS takes seconds for each. So there are only a few.
_RACERS = 3
_MOST_ROUNDS = 20
_ENOUGH_SECONDS = 1


def probe(store: Store) -> None:
    """Raise unless each race has at most one winner, whose bytes stay. Nothing is left behind."""
    deadline = time.monotonic() + _ENOUGH_SECONDS
    with _removing_new_folders(store.local_path("")), ThreadPoolExecutor(_RACERS) as pool:
        for _ in range(_MOST_ROUNDS):
            path = f"_probe-{uuid.uuid4().hex}.tmp"
            try:
                _race(store, path, pool)
            finally:
                store.delete(path)
            if time.monotonic() > deadline:
                return


def _race(store: Store, path: str, pool: ThreadPoolExecutor) -> None:
    start = threading.Barrier(_RACERS)

    def create(racer: int) -> bool:
        return store.create(path, bytes([racer]), scratch=f"{racer}{path}")

    def run(racer: int) -> bool:
        start.wait()
        return create(racer)

    runs = [pool.submit(run, racer) for racer in range(_RACERS)]
    for each in runs:
        each.exception()  # All must end before the file is deleted.
    winners = [bytes([racer]) for racer, each in enumerate(runs) if each.result()]
    latecomer_won = create(_RACERS)
    # No winner at all is sound: a retried request is told that its own file exists.
    if latecomer_won or winners not in ([], [store.read(path)]):
        raise HeadraceError(
            f"{store.location} let more than one writer create the same file, so records could be lost or "
            "doubled there. Use a store that has conditional writes (If-None-Match)"
        )


@contextmanager
def _removing_new_folders(root: Path | None) -> Iterator[None]:
    absent = [folder for folder in (root, *root.parents) if not folder.exists()] if root else []
    try:
        yield
    finally:
        for folder in absent:
            with suppress(OSError):  # A writer has moved in since.
                folder.rmdir()
