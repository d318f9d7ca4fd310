"""The forms of an Avro schema that a producer needs."""

import json
from typing import Any

from fastavro import parse_schema as parse_for_fastavro

from headrace.decode.avro.parse import definitions, load_json
from headrace.decode.avro.render import render
from headrace.decode.avro.schema import Type
from headrace.decode.format import SchemaSource

_NESTING_KEYS = ("type", "items", "values", "fields")


def standalone(source: SchemaSource) -> str:
    """The schema with its references written in place. Unlike `render`, it keeps logical types and docs."""
    schema = load_json(source.text)
    unplaced = {
        name: node | {"name": name, "namespace": name.rpartition(".")[0]}
        for name, node, _ in definitions([load_json(text) for _, text in source.references])
    }
    own = {name for name, _, _ in definitions(schema)}
    placed: set[str] = set()

    def place(node: Any, namespace: str) -> Any:
        if isinstance(node, list):
            return [place(each, namespace) for each in node]
        if isinstance(node, str):
            name = next(
                (each for each in (f"{namespace}.{node}", node) if each in own or each in unplaced), ""
            )
            return place(unplaced[name], namespace) if name and name not in own | placed else node
        if not isinstance(node, dict):
            return node
        name, definition, _ = next(definitions(node, namespace), ("", None, ""))
        if definition is node:
            if name in placed:
                return name
            placed.add(name)
            namespace = name.rpartition(".")[0]
        return node | {key: place(node[key], namespace) for key in _NESTING_KEYS if key in node}

    return json.dumps(place(schema, ""))


def without_defaults(schema: Type) -> Any:
    """For fastavro, which refuses the wrong defaults that real writers have. Writing needs none of them."""

    def strip(node: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in node.items() if key != "default"}

    return parse_for_fastavro(json.loads(render(schema), object_hook=strip))
