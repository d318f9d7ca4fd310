"""The JSON form of a reader's saved state, which records its own kind and version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace.errors import ConfigError


def dump(kind: str, version: int, fields: dict[str, Any]) -> str:
    return json.dumps({"kind": kind, "version": version, **fields}, sort_keys=True)


def as_dict(kind: str, version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Plain JSON values that share nothing with `fields`."""
    return dict(json.loads(dump(kind, version, fields)))


@contextmanager
def parsed(kind: str, version: int, text: str | bytes, place: str) -> Iterator[Mapping[str, Any]]:
    """As `checked`, for text."""
    with _expecting(kind, place):
        fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    with checked(kind, version, fields, place):
        yield fields


@contextmanager
def checked(kind: str, version: int, fields: Mapping[str, Any], place: str) -> Iterator[Mapping[str, Any]]:
    """Yield the fields. If the block finds one missing or of the wrong type, that becomes a ConfigError."""
    with _expecting(kind, place):
        if fields["kind"] != kind:
            raise ConfigError(f"{place}: this is a {fields['kind']!r}, not a {kind}")
        if fields["version"] > version:
            raise ConfigError(
                f"{place}: this {kind} has version {fields['version']}, which needs a newer Headrace"
            )
        yield fields


@contextmanager
def _expecting(kind: str, place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{place}: this is not a {kind} that Headrace wrote") from None
