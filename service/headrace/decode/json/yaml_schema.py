"""Reads a JSON Schema that is written in YAML."""

import json
import re
from typing import Any

import yaml

from headrace.errors import SchemaError
from headrace.features.naming import MAX_FEATURES

# An alias can make a short text stand for a vast one.
_MAX_VALUES = 50 * MAX_FEATURES
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


def yaml_to_json(name: str, text: str) -> str:
    """Only what JSON spells alike is a boolean or a number, so the key `on` and the symbol `NO` stay text."""
    try:
        if not isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise SchemaError(f"{name} is neither JSON nor a YAML mapping")
        return json.dumps(_Converter(name).value(root))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SchemaError(f"{name}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SchemaError(f"{name}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise SchemaError(f"{name} is nested too deeply, or has an alias inside what it names") from None


class _Converter:
    def __init__(self, name: str) -> None:
        self._name, self._values = name, 0
        self._converted: dict[yaml.Node, tuple[Any, int]] = {}
        """Each node's value, and how many values that holds. An alias is the node that it names."""

    def value(self, node: yaml.Node) -> Any:
        before = self._values
        if node not in self._converted:
            self._converted[node] = self._convert(node), 1 + self._values - before
        value, size = self._converted[node]
        self._values = before + size
        if self._values > _MAX_VALUES:
            raise SchemaError(f"{self._name} expands past the limit of {_MAX_VALUES:,} values")
        return value

    def _convert(self, node: yaml.Node) -> Any:
        match node:
            case yaml.MappingNode():
                return self._object(node)
            case yaml.SequenceNode():
                return list(map(self.value, node.value))
            case yaml.ScalarNode(style=None, value=text):
                return json.loads(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower(), text)
        return node.value

    def _object(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own = {}
        for key, value in ((key, self.value(each)) for key, each in node.value):
            sources = value if isinstance(value, list) else [value]
            if key.tag == _MERGE_TAG and all(isinstance(each, dict) for each in sources):
                merged = {name: item for each in reversed(sources) for name, item in each.items()} | merged
            elif isinstance(key, yaml.ScalarNode):
                own[key.value] = _type_names(value) if key.value == "type" else value
            else:
                raise SchemaError(f"{self._name}, line {key.start_mark.line + 1}: a key must be text")
        return merged | own


def _type_names(value: Any) -> Any:
    """People write `type: [string, null]`, with no quotes."""
    return ["null" if each is None else each for each in value] if isinstance(value, list) else value
