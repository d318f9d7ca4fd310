"""The keys that a topic's Examples hold: from a file, or from the first good message."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from google.protobuf.message import DecodeError

from headrace.decode.example.message import LIST_NAMES, example_class
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.feature import DType, Feature
from headrace.features.naming import FieldPath

ONE, OPTIONAL, LIST = "", " or null", "[*]"

_VERSION = 1
_TYPE = re.compile(r"(int64|float32|bytes)(| or null|\[\*\])")
_DTYPES = {name: dtype for dtype, name in LIST_NAMES.items()}
_CHOICES = (
    "Use int64, float32 or bytes, alone or as in `int64 or null` and `int64[*]`. "
    "A fixed length is a `shape` under features.overrides"
)


@dataclass(frozen=True)
class Key:
    name: str
    dtype: DType
    count: str
    """ONE, OPTIONAL or LIST."""

    def features(self) -> Iterator[Feature]:
        """The mask if there is one, then the value."""
        path = FieldPath().field(self.name)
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
    """One value is taken for a scalar, and any other number for a list. No list at all gives no type."""
    try:
        example: Any = example_class().FromString(body)
    except DecodeError:
        raise Fault(Reason.MALFORMED, "it is not a tf.train.Example") from None
    keys = [
        Key(name, _DTYPES[kind], ONE if len(getattr(feature, kind).value) == 1 else LIST)
        for name, feature in sorted(example.features.feature.items())
        if name and (kind := feature.WhichOneof("kind"))
    ]
    if not keys:
        raise Fault(Reason.MALFORMED, "it is not a tf.train.Example with any features")
    return keys


def keys_to_text(keys: list[Key]) -> str:
    return json.dumps({"version": _VERSION, "keys": {key.name: key.dtype + key.count for key in keys}})


def keys_from_text(text: str) -> list[Key]:
    stored = json.loads(text)
    if stored["version"] > _VERSION:
        raise SchemaError("the dataset's Example keys were stored by a newer Headrace")
    return _keys(list(stored["keys"].items()))


def _keys(declared: list[tuple[Any, Any]]) -> list[Key]:
    if not declared or not all(name and isinstance(name, str) for name, _ in declared):
        raise SchemaError("it must give each feature's name and type, as in `label: int64`")
    keys: dict[str, Key] = {}
    for name, type_text in declared:
        if not (isinstance(type_text, str) and (match := _TYPE.fullmatch(type_text))):
            raise SchemaError(f"the type of {name!r} is not known. {_CHOICES}")
        if name in keys:
            raise SchemaError(f"{name!r} is declared twice")
        keys[name] = Key(name, DType(match[1]), match[2])
    return list(keys.values())
