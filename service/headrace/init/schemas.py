"""The schema files that `init` writes, for messages that name no schema."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import yaml

from headrace.decode.example.keys import LIST, ONE, OPTIONAL, Key, keys_in_entries
from headrace.decode.json.inference import infer_schema
from headrace.errors import Fault, SchemaError


class _Event(msgspec.Struct):
    before: msgspec.Raw = msgspec.Raw(b"null")
    after: msgspec.Raw = msgspec.Raw(b"null")


def json_schema(bodies: Sequence[bytes]) -> str | None:
    """None unless the bodies are JSON that gives features."""
    try:
        schema = infer_schema(bodies)
    except SchemaError:
        return None
    if schema is None:
        return None
    text = json.dumps(schema, indent=2, ensure_ascii=False)
    # The file is for people, and a key may hold what an editor or a terminal would not show as it is.
    return (text if text.replace("\n", "").isprintable() else json.dumps(schema, indent=2)) + "\n"


def changed_rows(bodies: Sequence[bytes]) -> list[bytes]:
    """The row of each of Debezium's change events, as it was written."""
    rows = []
    for body in bodies:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            event = msgspec.json.decode(body, type=_Event)
            rows += [row for row in map(bytes, (event.after, event.before)) if row != b"null"][:1]
    return rows


def example_keys(bodies: Sequence[bytes]) -> str | None:
    """The keys of all the Examples, where the first alone would take a list with one value for a scalar."""
    seen: dict[tuple[str, bool], list[Key]] = defaultdict(list)
    examples = 0
    for body in bodies:
        with suppress(Fault):
            keys = keys_in_entries(body)
            examples += bool(keys)
            for key in keys:
                seen[key.identity].append(key)
    lines = []
    for keys in seen.values():
        key = max(dict.fromkeys(keys), key=keys.count)
        if any(each.count == LIST and each.dtype == key.dtype for each in keys):
            key = replace(key, count=LIST)
        elif key.count == ONE and len(keys) < examples:
            key = replace(key, count=OPTIONAL)
        lines.append(yaml.safe_dump({key.name: key.dtype + key.count}))
    return "".join(lines) or None
