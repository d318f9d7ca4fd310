"""JSON text that says what it is, and which version of that."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.errors import ConfigError


def dump(kind: str, version: int, fields: dict[str, Any]) -> str:
    return json.dumps({"kind": kind, "version": version, **fields}, sort_keys=True)


@contextmanager
def parsed(kind: str, version: int, text: str | bytes, place: str) -> Iterator[dict[str, Any]]:
    """Gives the fields. One that is missing or of the wrong type, inside the block, becomes a ConfigError."""
    try:
        fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if fields["kind"] != kind:
            raise ConfigError(f"{place}: this is a {fields['kind']!r}, not a {kind}")
        if fields["version"] > version:
            raise ConfigError(
                f"{place}: this {kind} has version {fields['version']}, which needs a newer Headrace"
            )
        yield fields
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{place}: this is not a {kind} that Headrace wrote") from None
