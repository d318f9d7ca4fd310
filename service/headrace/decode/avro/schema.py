"""Parses an Avro schema's JSON into the type tree, and renders the tree back as JSON.

fastavro's parser would refuse schemas that producers really use (a wrong default, an invalid decimal), needs
references in order, and has no limits.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fastavro.schema import fingerprint as digest

from headrace.decode.format import SchemaSource, check_schema_size
from headrace.decode.types import (
    NO_DEFAULT,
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
    decimal_of,
)
from headrace.errors import SchemaError
from headrace.features.feature import LogicalType
from headrace.features.naming import MAX_NESTING
from headrace.text import did_you_mean

PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")

_FIXED_BYTES = {"null": 0, "float": 4, "double": 8}
_NAMED_KINDS = ("record", "error", "enum", "fixed")
_MAX_SIZE = 2**31 - 1
_JSON_NAMES = {str: "text", list: "a list", int: "a whole number"}
_TIMES = {
    "int": (LogicalType.DATE, LogicalType.TIME_MILLIS),
    "long": (
        LogicalType.TIME_MICROS,
        LogicalType.TIMESTAMP_MILLIS,
        LogicalType.TIMESTAMP_MICROS,
        LogicalType.TIMESTAMP_NANOS,
        LogicalType.LOCAL_TIMESTAMP_MILLIS,
        LogicalType.LOCAL_TIMESTAMP_MICROS,
        LogicalType.LOCAL_TIMESTAMP_NANOS,
    ),
}


def parse_schema(source: SchemaSource) -> Type:
    texts = [source.text, *(text for _, text in source.references)]
    check_schema_size(texts)
    schema, *references = map(load_json, texts)
    return _SchemaParser(references).parse(schema, "", "the schema", 0)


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
    """Yields (full name, JSON, outer namespace) for each named type, outermost first."""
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


def min_bytes(schema: Type) -> int:
    """The length of the shortest encoding of any value. Zero means that every value is encoded as nothing."""
    match schema:
        case Record():
            return schema.min_bytes
        case Fixed():
            return schema.size
    return _FIXED_BYTES.get(schema.kind, 1)


def describe(schema: Type) -> str:
    """The type in words, for an error message."""
    match schema:
        case Union():
            return " or ".join(map(describe, schema.branches)) or "an empty union"
        case Fixed():
            return f"{'decimal ' if schema.decimal else ''}fixed {schema.full_name} of size {schema.size}"
        case Named():
            return f"{schema.kind} {schema.full_name}"
    return "decimal" if decimal_of(schema) else schema.kind


def _full_name(node: dict[str, Any], outer_namespace: str) -> str:
    name: str = node["name"]
    namespace = outer_namespace if node.get("namespace") is None else node["namespace"]
    return name.removeprefix(".") if "." in name or not namespace else f"{namespace}.{name}"


def _require(node: Any, key: str, kind: type, where: str) -> Any:
    if not isinstance(node, dict) or key not in node:
        raise SchemaError(f"{where} has no {key!r}")
    if kind is not object and type(node[key]) is not kind:
        raise SchemaError(f"{where}: {key!r} must be {_JSON_NAMES[kind]}")
    return node[key]


def _unique_names(names: Any, what: str, where: str) -> list[str]:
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
    return tuple(_unique_names(node.get("aliases") or [], "former name", where))


def _decimal(node: dict[str, Any], size: int | None = None) -> Decimal | None:
    """The specification reads an invalid decimal as its underlying bytes."""
    precision, scale = node.get("precision"), node.get("scale", 0)
    if node.get("logicalType") != "decimal" or type(precision) is not int or type(scale) is not int:
        return None
    fits = size is None or precision <= (8 * size - 1) * math.log10(2)
    return Decimal(precision, scale) if fits and precision > 0 and 0 <= scale <= precision else None


def _primitive(kind: str, node: dict[str, Any]) -> Primitive:
    logical_type, connect_name = node.get("logicalType"), node.get("connect.name")
    return Primitive(
        kind,
        _decimal(node) if kind == "bytes" else None,
        LogicalType(logical_type) if logical_type in _TIMES.get(kind, ()) else None,
        connect_name if isinstance(connect_name, str) else None,
    )


def branch_names(branches: list[Type]) -> list[str]:
    """A named type goes by its short name, unless another branch has that name too."""
    short_names = [each.short_name if isinstance(each, Named) else each.kind for each in branches]
    uses = Counter(name for name, each in zip(short_names, branches, strict=True) if each.kind != "null")
    return [
        each.full_name if isinstance(each, Named) and uses[name] > 1 else name
        for name, each in zip(short_names, branches, strict=True)
    ]


class _SchemaParser:
    def __init__(self, references: list[Any]) -> None:
        self._referenced = {name: (node, outer) for name, node, outer in definitions(references)}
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
        kind = _require(node, "type", object, where)
        if kind == "array":
            return Array(self.parse(_require(node, "items", object, where), namespace, where, depth + 1))
        if kind == "map":
            return Map(self.parse(_require(node, "values", object, where), namespace, where, depth + 1))
        if kind in _NAMED_KINDS:
            return self._named(node, namespace, where, depth)
        if kind in PRIMITIVES:
            return _primitive(kind, node)
        return self.parse(kind, namespace, where, depth + (not isinstance(kind, str)))

    def _look_up(self, name: str, namespace: str, where: str, depth: int) -> Type:
        for full_name in (_full_name({"name": name}, namespace), name):
            if full_name in self._defined:
                return self._defined[full_name][0]
            if full_name in self._referenced:
                return self._named(*self._referenced[full_name], where, depth)
        hint = did_you_mean(name, [*PRIMITIVES, *self._defined, *self._referenced])
        if name == "object":
            hint = ". Avro calls it `record`. If this is a JSON Schema, set `format: json`"
        raise SchemaError(f"{where} has the unknown type {name!r}{hint}")

    def _union(self, nodes: list[Any], namespace: str, where: str, depth: int) -> Union:
        branches = [self.parse(node, namespace, where, depth + isinstance(node, list)) for node in nodes]
        if any(isinstance(branch, Union) for branch in branches):
            raise SchemaError(f"{where} has a union directly inside a union")
        _unique_names(
            [each.full_name if isinstance(each, Named) else each.kind for each in branches], "branch", where
        )
        return Union(branches, branch_names(branches))

    def _named(self, node: dict[str, Any], namespace: str, where: str, depth: int) -> Type:
        _require(node, "name", str, f"the {node['type']} in {where}")
        (name,) = _unique_names([_full_name(node, namespace)], "name", where)
        if name in self._defined:
            schema, first_node = self._defined[name]
            if node != first_node:  # References often repeat a shared type.
                raise SchemaError(f"{where} defines the type {name} again, differently")
            return schema
        aliases = _aliases(node, name)
        if node["type"] == "enum":
            symbols = _unique_names(_require(node, "symbols", list, name), "symbol", name)
            schema = Enum(name, aliases, symbols, node["default"] if node.get("default") in symbols else None)
        elif node["type"] == "fixed":
            size = _require(node, "size", int, name)
            if not 0 <= size <= _MAX_SIZE:
                raise SchemaError(f"{name}: 'size' must be from 0 to {_MAX_SIZE:,}")
            schema = Fixed(name, aliases, size, _decimal(node, size))
        else:
            schema = Record(name, aliases)
        self._defined[name] = schema, node
        if isinstance(schema, Record):
            self._read_fields(schema, _require(node, "fields", list, name), depth + 1)
        return schema

    def _read_fields(self, record: Record, nodes: list[Any], depth: int) -> None:
        owner = record.full_name
        names = [_require(node, "name", str, f"a field of {owner}") for node in nodes]
        for name, node in zip(_unique_names(names, "field", owner), nodes, strict=True):
            where = f"the field {owner}.{name}"
            schema = self.parse(_require(node, "type", object, where), owner.rpartition(".")[0], where, depth)
            record.fields.append(Field(name, schema, _aliases(node, where), node.get("default", NO_DEFAULT)))
        record.min_bytes = min(sum(min_bytes(field.type) for field in record.fields), _MAX_SIZE)


def render(schema: Type, annotated: bool = False) -> str:
    """JSON that stands alone: it has all that reading depends on, with references written in place.

    Unless `annotated`, it leaves out which numbers are times, and Connect's names. Datasets and caches know a
    schema by that text, so it must stay.
    """
    return json.dumps(_Renderer(canonical=False, annotated=annotated).node(schema))


def fingerprint(schema: Type) -> bytes:
    """CRC-64-AVRO of the Parsing Canonical Form, as a single-object message holds it."""
    canonical = json.dumps(_Renderer(canonical=True).node(schema), separators=(",", ":"), ensure_ascii=False)
    return bytes.fromhex(digest(canonical, "CRC-64-AVRO"))


class _Renderer:
    def __init__(self, canonical: bool, annotated: bool = False) -> None:
        self._canonical, self._annotated = canonical, annotated
        self._written: set[str] = set()

    def node(self, schema: Type) -> Any:
        if isinstance(schema, Union):
            return [self.node(branch) for branch in schema.branches]
        if isinstance(schema, Named) and schema.full_name in self._written:
            return schema.full_name
        node = self._structure(schema) | ({} if self._canonical else _annotations(schema))
        if self._annotated and isinstance(schema, Primitive):
            notes = {"logicalType": schema.time, "connect.name": schema.connect_name}
            node |= {key: note for key, note in notes.items() if note}
        return node if len(node) > 1 else schema.kind

    def _structure(self, schema: Type) -> dict[str, Any]:
        node: dict[str, Any] = {"type": schema.kind}
        if isinstance(schema, Named):
            self._written.add(schema.full_name)
            node = {"name": schema.full_name} | node
        match schema:
            case Array():
                node["items"] = self.node(schema.items)
            case Map():
                node["values"] = self.node(schema.values)
            case Enum():
                node["symbols"] = schema.symbols
            case Fixed():
                node["size"] = schema.size
            case Record():
                node["fields"] = [self._field(field) for field in schema.fields]
        return node

    def _field(self, field: Field) -> dict[str, Any]:
        node = {"name": field.name, "type": self.node(field.type)}
        if not self._canonical and field.aliases:
            node["aliases"] = field.aliases
        if not self._canonical and field.default is not NO_DEFAULT:
            node["default"] = field.default
        return node


def _annotations(schema: Type) -> dict[str, Any]:
    annotations: dict[str, Any] = {}
    if isinstance(schema, Named) and "." not in schema.full_name:
        annotations["namespace"] = ""  # Or it would take that of the record around it.
    if isinstance(schema, Named) and schema.aliases:
        annotations["aliases"] = schema.aliases
    if isinstance(schema, Enum) and schema.default:
        annotations["default"] = schema.default
    if decimal := decimal_of(schema):
        annotations |= {"logicalType": "decimal", "precision": decimal.precision, "scale": decimal.scale}
    return annotations
