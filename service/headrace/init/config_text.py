"""Writes a config as commented YAML. Any name in it stays text, in a value and in a comment."""

import json
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from headrace.init.entry import Entry, Note, Settings
from headrace.text import printable

_WIDTH = 110
_INDENT = "  "
_HEADING = "Written by `headrace init`. docs/configuration.md has every key. Paths start at this file."
_REMARKS = {
    "evolve": "add features as the producers add fields",
    "path": "or s3://bucket/prefix. Each topic gets a folder",
}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Only double quotes keep a line break or a control character on one line, as an escape."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def config_text(
    services: Mapping[str, Settings], topics: Mapping[str, Entry], variables: Sequence[str]
) -> str:
    """`variables` are those of the environment that the config relies on."""
    lines = [*_comment(_HEADING)]
    if variables:
        lines += _comment(f"It also needs these environment variables: {', '.join(variables)}.")
    for name, settings in services.items():
        lines += ["", f"{name}:", *_settings_lines(settings, _INDENT)]
    lines += ["", "topics:"]
    for name, entry in topics.items():
        lines += [f"{_INDENT}{inline(name)}:", *_settings_lines(entry.settings, 2 * _INDENT)]
        lines += [line for note in entry.notes for line in _note_lines(note, 2 * _INDENT)]
    return "\n".join(lines) + "\n"


def inline(value: Any) -> str:
    """As YAML on one line."""
    is_visible = json.dumps(value, ensure_ascii=False).isprintable()
    text: str = yaml.dump(
        [value],
        None,
        _Dumper,
        default_flow_style=True,
        sort_keys=False,
        width=sys.maxsize,
        allow_unicode=is_visible,
    )
    return text.strip()[1:-1]


def _settings_lines(settings: Settings, indent: str) -> Iterator[str]:
    for key, value in settings.items():
        yield f"{indent}{key}: {inline(value)}" + (f" # {_REMARKS[key]}" if key in _REMARKS else "")


def _note_lines(note: Note, indent: str) -> Iterator[str]:
    yield from _comment(f"TODO: {note.text}" if note.is_needed else note.text, indent)
    yield from _settings_lines(note.settings or {}, f"{indent}# ")


def _comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=start,
        break_long_words=False,
        break_on_hyphens=False,
    )
