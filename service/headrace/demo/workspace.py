"""What both demos need around them: a new folder, and a config that reaches nothing real."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from headrace.config import Config, load_config
from headrace.errors import HeadraceError

# The notice about oneDNN ignores the log level.
QUIET_TENSORFLOW = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}


def new_folder(parent: Path) -> Path:
    """Make a folder for this run. A dataset belongs to one topic, and every run has a new topic."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := parent / f"run-{number}").mkdir()
                break
    except OSError as error:
        raise HeadraceError(
            f"cannot write under {parent}: {error.strerror}; choose a folder with --output"
        ) from None
    return folder


def isolated_config(settings: dict[str, Any], saved_as: Path) -> Config:
    """The environment may move the status page, but must not point the demo at a real broker or store."""
    from_environment = load_config(saved_as)
    config = Config.model_validate(settings, context={"folder": saved_as.parent})
    return config.model_copy(update={"http": from_environment.http, "log": from_environment.log})
