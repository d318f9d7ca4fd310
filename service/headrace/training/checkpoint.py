"""The folder in which ResumeCallback keeps weights and a position, so that they change as one.

Weights go under a new name each time. Replacing checkpoint.json, which names them, is the commit point.
"""

import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from headrace.training import versioned

_KIND, _VERSION = "checkpoint", 1
_INDEX = "checkpoint.json"
_WEIGHTS_PREFIX, _WEIGHTS_SUFFIX = "resume-", ".weights.h5"


@dataclass(frozen=True)
class Checkpoint:
    weights: str
    position: str
    epoch: int
    """The epoch that the position lies in, from 0."""

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / _INDEX
        if not path.exists():
            return None
        with versioned.parsed(_KIND, _VERSION, path.read_bytes(), str(path)) as fields:
            return cls(fields["weights"], fields["position"], int(fields["epoch"]))

    @classmethod
    def save(cls, folder: Path, write_weights: Callable[[Path], None], position: str, epoch: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights = folder / f"{_WEIGHTS_PREFIX}{uuid.uuid4().hex}{_WEIGHTS_SUFFIX}"
        write_weights(weights)
        draft = folder / f"{_INDEX}.tmp"
        draft.write_text(versioned.dump(_KIND, _VERSION, asdict(cls(weights.name, position, epoch))))
        sync(weights, draft, folder)
        draft.replace(folder / _INDEX)
        sync(folder)
        for older in set(folder.glob(f"{_WEIGHTS_PREFIX}*{_WEIGHTS_SUFFIX}")) - {weights}:
            older.unlink()


def sync(*paths: Path) -> None:
    """Make files, or the names in folders, survive a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
