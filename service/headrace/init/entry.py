"""What `init` has found out about one topic."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Settings = dict[str, Any]
"""Keys under a topic, as the config file has them."""


class Note(NamedTuple):
    """A comment in the config, which is also printed."""

    text: str
    settings: Settings | None = None
    """What it suggests. They are written as comments too, and work when the `#` is removed."""
    is_needed: bool = False
    """Whether `run` cannot read the topic until someone has seen to it."""


class Hint(NamedTuple):
    """A line of output that is neither a failure nor a warning."""

    subject: str
    text: str


@dataclass
class Entry:
    settings: Settings
    files: dict[str, str] = field(default_factory=dict)
    """The text of each schema file that the settings name."""
    notes: list[Note] = field(default_factory=list)
    is_guess: bool = False
    """The topic has no message to prove the settings by."""

    @property
    def is_ready(self) -> bool:
        return not any(note.is_needed for note in self.notes)
