"""Checks on what callers pass to the two readers."""

import os
from collections.abc import Iterable
from numbers import Integral

from headrace.errors import ConfigError

PathName = str | bytes | os.PathLike[str]
Paths = PathName | Iterable[PathName]


def path_name(path: PathName) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise ConfigError(f"expected a file's name, not {path!r}") from None


def listed_paths(paths: Paths) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [path_name(paths)]
    return list(map(path_name, paths))


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if not isinstance(value, Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r}")
    if least is not None and value < least:
        raise ConfigError(f"{name} must be at least {least}, not {value}")
    return int(value)
