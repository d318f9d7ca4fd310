"""Writes a parsed schema back as JSON that stands alone."""

import json
from typing import Any

from fastavro.schema import fingerprint as digest

from headrace.decode.avro.schema import (
    NO_DEFAULT,
    Array,
    Enum,
    Field,
    Fixed,
    Map,
    Named,
    Record,
    Type,
    Union,
    decimal_of,
)


def render(schema: Type) -> str:
    """Everything that reading depends on, with references written in place."""
    return json.dumps(_Renderer(canonical=False).node(schema))


def fingerprint(schema: Type) -> bytes:
    """CRC-64-AVRO of the Parsing Canonical Form, as a single-object message holds it."""
    canonical = json.dumps(_Renderer(canonical=True).node(schema), separators=(",", ":"), ensure_ascii=False)
    return bytes.fromhex(digest(canonical, "CRC-64-AVRO"))


class _Renderer:
    def __init__(self, canonical: bool) -> None:
        self._canonical = canonical
        self._written: set[str] = set()

    def node(self, schema: Type) -> Any:
        if isinstance(schema, Union):
            return [self.node(branch) for branch in schema.branches]
        if isinstance(schema, Named) and schema.full_name in self._written:
            return schema.full_name
        node = self._structure(schema) | ({} if self._canonical else _annotations(schema))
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
    notes: dict[str, Any] = {}
    if isinstance(schema, Named) and "." not in schema.full_name:
        notes["namespace"] = ""  # Or it would take that of the record around it.
    if isinstance(schema, Named) and schema.aliases:
        notes["aliases"] = schema.aliases
    if isinstance(schema, Enum) and schema.default:
        notes["default"] = schema.default
    if decimal := decimal_of(schema):
        notes |= {"logicalType": "decimal", "precision": decimal.precision, "scale": decimal.scale}
    return notes
