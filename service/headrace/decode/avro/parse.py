"""Reads a schema's JSON.

fastavro's parser would refuse schemas that producers really use (a wrong default, an invalid decimal), needs
references in order, and has no limits.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

from headrace.decode.avro.schema import (
    NO_DEFAULT,
    PRIMITIVES,
    Array,
    Decimal,
    Enum,
    Field,
    Fixed,
    Map,
    Named,
    Primitive,
    Record,
    Type,
    Union,
    least_bytes,
)
from headrace.decode.format import MAX_SCHEMA_BYTES, SchemaSource
from headrace.errors import SchemaError
from headrace.features.places import MAX_NESTING
from headrace.text import byte_size, did_you_mean

_NAMED_KINDS = ("record", "error", "enum", "fixed")
_LARGEST_SIZE = 2**31 - 1
_JSON_NAMES = {str: "text", list: "a list", int: "a whole number"}


def parse_schema(source: SchemaSource) -> Type:
    texts = [source.text, *(text for _, text in source.references)]
    if sum(map(len, texts)) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"the schema is past the limit of {byte_size(MAX_SCHEMA_BYTES)}")
    schema, *references = map(load_json, texts)
    return _Parser(references).parse(schema, "", "the schema", 0)


def load_json(text: str) -> Any:
    if text.strip() in PRIMITIVES:
        return text.strip()
    try:
        return json.loads(text)
    except RecursionError:
        raise SchemaError(f"the schema is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise SchemaError(f"the schema is not valid JSON: {error}") from None


def definitions(node: Any, namespace: str = "", depth: int = 0) -> Iterator[tuple[str, Any, str]]:
    """(full name, JSON, enclosing namespace) of each named type, outermost first."""
    if depth > 4 * MAX_NESTING:  # A level can be a record, its list of fields, a field and a union.
        return
    children = node if isinstance(node, list) else []
    if isinstance(node, dict):
        if node.get("type") in _NAMED_KINDS and isinstance(node.get("name"), str):
            name = _full_name(node, namespace)
            yield name, node, namespace
            namespace = name.rpartition(".")[0]
        children = [node.get(key) for key in ("type", "items", "values", "fields")]
    for child in children:
        yield from definitions(child, namespace, depth + 1)


def _full_name(node: dict[str, Any], enclosing: str) -> str:
    name: str = node["name"]
    namespace = enclosing if node.get("namespace") is None else node["namespace"]
    return name.removeprefix(".") if "." in name or not namespace else f"{namespace}.{name}"


def _need(node: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(node, dict) or key not in node:
        raise SchemaError(f"{where} has no {key!r}")
    if kind is not object and type(node[key]) is not kind:
        raise SchemaError(f"{where}: {key!r} must be {_JSON_NAMES[kind]}")
    return node[key]


def _names(names: Any, what: str, where: str) -> list[str]:
    if not isinstance(names, list):
        raise SchemaError(f"{where}: each {what} must be in a list")
    seen = set()
    for name in names:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise SchemaError(f"{where}: {name!r} cannot be a {what}")
        if name in seen:
            raise SchemaError(f"{where} has the {what} {name!r} twice")
        seen.add(name)
    return names


def _aliases(node: dict[str, Any], where: str) -> tuple[str, ...]:
    return tuple(_names(node.get("aliases") or [], "former name", where))


def _decimal(node: dict[str, Any], size: int | None = None) -> Decimal | None:
    """The specification reads an invalid decimal as its underlying bytes."""
    precision, scale = node.get("precision"), node.get("scale", 0)
    if node.get("logicalType") != "decimal" or type(precision) is not int or type(scale) is not int:
        return None
    fits = size is None or precision <= (8 * size - 1) * math.log10(2)
    return Decimal(precision, scale) if fits and precision > 0 and 0 <= scale <= precision else None


class _Parser:
    def __init__(self, references: list[Any]) -> None:
        self._referenced = {name: (node, space) for name, node, space in definitions(references)}
        self._defined: dict[str, tuple[Type, Any]] = {}

    def parse(self, node: Any, namespace: str, where: str, depth: int) -> Type:
        if depth > MAX_NESTING:
            raise SchemaError(f"{where} is nested past the limit of {MAX_NESTING} levels")
        if isinstance(node, str):
            return Primitive(node) if node in PRIMITIVES else self._look_up(node, namespace, where, depth)
        if isinstance(node, list):
            return self._union(node, namespace, where, depth)
        if not isinstance(node, dict):
            raise SchemaError(f"{where}: {json.dumps(node)} is not a type; a type's name goes in quotes")
        kind = _need(node, "type", object, where)
        if kind == "array":
            return Array(self.parse(_need(node, "items", object, where), namespace, where, depth + 1))
        if kind == "map":
            return Map(self.parse(_need(node, "values", object, where), namespace, where, depth + 1))
        if kind in _NAMED_KINDS:
            return self._named(node, namespace, where, depth)
        if kind == "bytes":
            return Primitive(kind, _decimal(node))
        return self.parse(kind, namespace, where, depth + (not isinstance(kind, str)))

    def _look_up(self, name: str, namespace: str, where: str, depth: int) -> Type:
        for full_name in (_full_name({"name": name}, namespace), name):
            if full_name in self._defined:
                return self._defined[full_name][0]
            if full_name in self._referenced:
                return self._named(*self._referenced[full_name], where, depth)
        hint = did_you_mean(name, [*PRIMITIVES, *self._defined, *self._referenced])
        raise SchemaError(f"{where} has the unknown type {name!r}{hint}")

    def _union(self, nodes: list[Any], namespace: str, where: str, depth: int) -> Union:
        branches = [self.parse(node, namespace, where, depth + isinstance(node, list)) for node in nodes]
        if any(isinstance(branch, Union) for branch in branches):
            raise SchemaError(f"{where} has a union directly inside a union")
        _names(
            [each.full_name if isinstance(each, Named) else each.kind for each in branches], "branch", where
        )
        return Union(branches)

    def _named(self, node: dict[str, Any], namespace: str, where: str, depth: int) -> Type:
        _need(node, "name", str, f"the {node['type']} in {where}")
        (name,) = _names([_full_name(node, namespace)], "name", where)
        if name in self._defined:
            schema, first_node = self._defined[name]
            if node != first_node:  # References often repeat a shared type.
                raise SchemaError(f"{where} defines the type {name} again, differently")
            return schema
        aliases = _aliases(node, name)
        if node["type"] == "enum":
            symbols = _names(_need(node, "symbols", list, name), "symbol", name)
            schema = Enum(name, aliases, symbols, node["default"] if node.get("default") in symbols else None)
        elif node["type"] == "fixed":
            size = _need(node, "size", int, name)
            if not 0 <= size <= _LARGEST_SIZE:
                raise SchemaError(f"{name}: 'size' must be from 0 to {_LARGEST_SIZE:,}")
            schema = Fixed(name, aliases, size, _decimal(node, size))
        else:
            schema = Record(name, aliases)
        self._defined[name] = schema, node
        if isinstance(schema, Record):
            self._read_fields(schema, _need(node, "fields", list, name), depth + 1)
        return schema

    def _read_fields(self, record: Record, nodes: list[Any], depth: int) -> None:
        owner = record.full_name
        names = _names([_need(node, "name", str, f"a field of {owner}") for node in nodes], "field", owner)
        for name, node in zip(names, nodes, strict=True):
            where = f"the field {owner}.{name}"
            schema = self.parse(_need(node, "type", object, where), owner.rpartition(".")[0], where, depth)
            record.fields.append(Field(name, schema, _aliases(node, where), node.get("default", NO_DEFAULT)))
        record.least_bytes = min(sum(least_bytes(field.type) for field in record.fields), _LARGEST_SIZE)
