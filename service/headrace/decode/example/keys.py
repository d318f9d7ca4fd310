"""The keys that a topic's Examples hold: from a file, from the first good message, or added by later ones."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml
from google.protobuf.message import DecodeError, Message

from headrace.decode.example.message import LIST_NAMES, entries_class, example_class
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.feature import DType, Feature
from headrace.features.naming import FieldPath

ONE, OPTIONAL, LIST, STEPS = "", " or null", "[*]", "[*, *]"

_VERSION, _RENAMED_VERSION = 1, 2
_TYPE = re.compile(r"(int64|float32|bytes)(| or null|\[\*\]|\[\*, ?\*\])")
_DTYPES = {name: dtype for dtype, name in LIST_NAMES.items()}
_CHOICES = (
    "Use int64, float32 or bytes, alone or as in `int64 or null`, `int64[*]` and `int64[*, *]`. "
    "A fixed length is a `shape` under features.overrides"
)


@dataclass(frozen=True)
class Key:
    name: str
    dtype: DType
    count: str
    """ONE, OPTIONAL or LIST, or STEPS for a SequenceExample's feature list."""
    suffix: str = ""
    """Added to its feature's name, where another key's features had that name first."""

    @property
    def is_steps(self) -> bool:
        return self.count == STEPS

    @property
    def identity(self) -> tuple[str, bool]:
        """A feature list may have the name of a key in the context."""
        return self.name, self.is_steps

    def features(self) -> Iterator[Feature]:
        """The mask if there is one, then the value."""
        path = FieldPath().field(self.name + self.suffix)
        if self.is_steps:
            yield replace(path.items().items().feature(self.dtype), opt_in=True)
            return
        if self.count == OPTIONAL:
            yield path.mask_feature()
            path = path.present()
        yield (path.items() if self.count == LIST else path).feature(self.dtype)


def keys_in_yaml(text: str) -> list[Key]:
    try:
        # Nodes leave a name such as `on` or `1` as text, and show a name that is given twice.
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SchemaError(f"it is not YAML: {error}") from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return _keys([(name.value, type_text.value) for name, type_text in pairs])


def keys_in_example(body: bytes) -> list[Key]:
    """The context's. One value is taken for a scalar, and any other number for a list."""
    features = _parse(example_class(), body).features.feature
    return [key for name, feature in sorted(features.items()) if (key := _context_key(name, feature))]


def keys_in_entries(body: bytes) -> list[Key]:
    """Those of the context, then the feature lists. An entry that holds no list has no type.

    Of several entries with one key the last gives the values, so a key whose last has no type is a LIST.
    """
    entries, keys = _parse(entries_class(), body), {}
    for entry in entries.context.entry:
        if key := _context_key(entry.key, entry.value):
            keys[key.identity] = key
        elif earlier := keys.get((entry.key, False)):
            keys[earlier.identity] = replace(earlier, count=LIST)
    for entry in entries.feature_lists.entry:
        kind = next(filter(None, (step.WhichOneof("kind") for step in entry.value.feature)), None)
        if entry.key and kind:
            keys[entry.key, True] = Key(entry.key, _DTYPES[kind], STEPS)
    return sorted(keys.values(), key=lambda key: (key.is_steps, key.name))


def _parse(message_class: type[Message], body: bytes) -> Any:
    try:
        return message_class.FromString(body)
    except DecodeError:
        raise Fault(Reason.MALFORMED, "it is not a tf.train.Example") from None


def _context_key(name: str, feature: Any) -> Key | None:
    if not (name and (kind := feature.WhichOneof("kind"))):
        return None
    return Key(name, _DTYPES[kind], ONE if len(getattr(feature, kind).value) == 1 else LIST)


def with_added(keys: list[Key], added: Iterable[Key]) -> list[Key]:
    """An added key whose features' names are taken gets a suffix. Feature lists come last."""
    keys, taken = list(keys), {name for key in keys for name in _names(key)}
    for key in added:
        named = replace(key, suffix="")
        while not taken.isdisjoint(_names(named)):
            named = replace(named, suffix=named.suffix + ("-steps" if key.is_steps else "-context"))
        keys.append(named)
        taken.update(_names(named))
    return sorted(keys, key=lambda key: key.is_steps)


def _names(key: Key) -> Iterator[str]:
    for feature in key.features():
        yield feature.name
        for inner in feature.levels[1:]:
            yield from (inner.name, inner.lengths_name)


def merged(reader: list[Key], writer: list[Key]) -> list[Key]:
    """Older rows lack a key that is added, so it is never a required scalar."""
    counts, known = {key.identity: key.count for key in writer}, {key.identity for key in reader}
    kept = [_optional(key) if counts.get(key.identity, OPTIONAL) == OPTIONAL else key for key in reader]
    return with_added(kept, (_optional(key) for key in writer if key.identity not in known))


def _optional(key: Key) -> Key:
    return replace(key, count=OPTIONAL) if key.count == ONE else key


def keys_to_text(keys: list[Key]) -> str:
    """The first release reads "keys" alone, which is right unless one of them has a suffix."""
    stored: dict[str, Any] = {"version": _VERSION, "keys": {}}
    for key in keys:
        section = "feature_lists" if key.is_steps else "keys"
        stored.setdefault(section, {})[key.name] = key.dtype + key.count
        if key.suffix:
            stored.setdefault(f"{section}_suffixes", {})[key.name] = key.suffix
            stored["version"] = stored["version"] if key.is_steps else _RENAMED_VERSION
    return json.dumps(stored)


def keys_from_text(text: str) -> list[Key]:
    stored = json.loads(text)
    if stored["version"] > _RENAMED_VERSION:
        raise SchemaError("the dataset's Example keys were stored by a newer Headrace")
    return [
        replace(_key(name, type_text), suffix=stored.get(f"{section}_suffixes", {}).get(name, ""))
        for section in ("keys", "feature_lists")
        for name, type_text in stored.get(section, {}).items()
    ]


def _keys(declared: list[tuple[Any, Any]]) -> list[Key]:
    if not declared or not all(name and isinstance(name, str) for name, _ in declared):
        raise SchemaError("it must give each feature's name and type, as in `label: int64`")
    keys: dict[tuple[str, bool], Key] = {}
    for name, type_text in declared:
        if (key := _key(name, type_text)).identity in keys:
            raise SchemaError(f"{name!r} is declared twice")
        keys[key.identity] = key
    return list(keys.values())


def _key(name: str, type_text: Any) -> Key:
    if not (isinstance(type_text, str) and (match := _TYPE.fullmatch(type_text))):
        raise SchemaError(f"the type of {name!r} is not known. {_CHOICES}")
    return Key(name, DType(match[1]), STEPS if "," in match[2] else match[2])
