"""Parses Kafka Connect's own schemas, as its JSON converters write them, into the type tree."""

import base64
import decimal
from contextlib import suppress
from typing import Any, Literal

import msgspec

from headrace.decode.envelope.logical_types import CONNECT_DECIMAL, VARIABLE_DECIMAL, unscaled_text
from headrace.decode.json.json_schema import UNTITLED
from headrace.decode.types import NO_DEFAULT, NULL, Array, Decimal, Field, Map, Primitive, Record, Type, Union
from headrace.errors import SchemaError
from headrace.features.naming import MAX_NESTING

_KINDS = {
    **dict.fromkeys(("int8", "int16", "int32"), "int"),
    "int64": "long",
    "float32": "float",
    "float64": "double",
}
_FROM_JSON_SCHEMA = {"object": "struct", "integer": "int64", "number": "double"}
_MAX_SCALE = 2**31
_MAX_DEFAULT_DIGITS = 1000


class _Schema(msgspec.Struct):
    type: Literal[
        "struct", "array", "map", "boolean", "string", "bytes",
        "int8", "int16", "int32", "int64", "float", "float32", "double", "float64",
    ]  # fmt: skip
    optional: bool = False
    name: str | None = None
    field: str | None = None
    default: Any = None
    parameters: dict[str, Any] | None = None
    fields: list["_Schema"] = []
    items: "_Schema | None" = None
    keys: "_Schema | None" = None
    values: "_Schema | None" = None


def parse_connect_schema(text: str) -> Type | None:
    """None if the text is in another schema language.

    It may be a struct's schema, a message that has one, or a JSON Schema that Connect made from one.
    """
    try:
        if (document := _connect_document(text)) is None:
            return None
        schema = msgspec.convert(document, _Schema)
        return _required(schema, schema.name or UNTITLED)  # A null payload is no row.
    except msgspec.ValidationError as error:
        raise SchemaError(f"the Connect schema is invalid: {error}") from None
    except RecursionError:
        raise SchemaError(f"the schema is nested past the limit of {MAX_NESTING} levels") from None


def _connect_document(text: str) -> Any:
    with suppress(msgspec.DecodeError, UnicodeError, _NotFromConnect):
        match document := msgspec.json.decode(text):
            case {"schema": schema} if document.keys() <= {"schema", "payload"}:
                return schema
            case {"type": "struct"}:
                return document
            case {"properties": dict(fields)} if all(map(_has_index, fields.values())) and fields:
                return _from_json_schema(document)
    return None


def _type(schema: _Schema | None, name: str) -> Type:
    if schema is None:
        raise SchemaError(f"the Connect schema of {name} is missing")
    required = _required(schema, name)
    if not schema.optional:
        return required
    branches = [NULL, required] if schema.default is None else [required, NULL]
    return Union(branches, [each.kind for each in branches])


def _required(schema: _Schema, name: str) -> Type:
    """Structs are named after their place, since Connect lets them share a name or have none."""
    match schema.type:
        case "struct":
            fields = [_field(each, name) for each in schema.fields]
            return Record(VARIABLE_DECIMAL if schema.name == VARIABLE_DECIMAL else name, (), fields)
        case "array":
            return Array(_type(schema.items, f"{name}.item"))
        case "map":
            keys, values = _type(schema.keys, f"{name}.key"), _type(schema.values, f"{name}.value")
            if schema.keys and schema.keys.type == "string":
                return Map(values)
            return Array(Record(name, (), [Field("key", keys), Field("value", values)]))
        case "bytes" if schema.name == CONNECT_DECIMAL:
            scale = _scale(schema)
            return Primitive("bytes", Decimal(max(scale, 1), scale))
    return Primitive(_KINDS.get(schema.type, schema.type), connect_name=schema.name)


def _field(schema: _Schema, owner: str) -> Field:
    if not schema.field:
        raise SchemaError(f"a field of {owner} has no name in the Connect schema")
    field_type = _type(schema, f"{owner}.{schema.field.replace('.', '%2E')}")
    with suppress(ValueError, TypeError, KeyError, ArithmeticError):  # As in Avro, a wrong default is none.
        if schema.default is not None:
            return Field(schema.field, field_type, default=_avro_default(schema, schema.default))
    return Field(schema.field, field_type, default=None if schema.optional else NO_DEFAULT)


def _scale(schema: _Schema) -> int:
    with suppress(ValueError):
        if abs(scale := int(str((schema.parameters or {}).get("scale")))) <= _MAX_SCALE:
            return scale
    raise SchemaError(f"the decimal {schema.field or 'value'} has no valid scale in the Connect schema")


def _avro_default(schema: _Schema | None, value: Any) -> Any:
    if schema is None or value is None:
        return None
    match schema.type, value:
        case "bytes", str():
            return base64.b64decode(value, validate=True).decode("latin-1")
        case "bytes", _:
            context = decimal.Context(Emax=_MAX_DEFAULT_DIGITS)
            return unscaled_text(int(decimal.Decimal(str(value)).scaleb(_scale(schema), context)))
        case "array", list():
            return [_avro_default(schema.items, each) for each in value]
        case "map", dict():
            return {key: _avro_default(schema.values, each) for key, each in value.items()}
        case "struct", _:
            return {each.field: _avro_default(each, value[each.field]) for each in schema.fields}
    return value


class _NotFromConnect(Exception):
    """A JSON Schema has more than Connect's converter would write."""


def _has_index(schema: Any) -> bool:
    return isinstance(schema, dict) and type(schema.get("connect.index")) is int


def _from_json_schema(schema: Any) -> dict[str, Any]:
    match schema:
        case {"oneOf": [{"type": "null"}, only]}:
            outer = {"default": schema["default"]} if "default" in schema else {}
            return _from_json_schema(only) | outer | {"optional": True}
        case {"type": "object", "connect.type": "map", "additionalProperties": values}:
            parts: dict[str, Any] = {"keys": {"type": "string"}, "values": _from_json_schema(values)}
        case {"type": "array", "connect.type": "map", "items": {"properties": {"key": key, "value": value}}}:
            parts = {"keys": _from_json_schema(key), "values": _from_json_schema(value)}
        case {"type": "array", "items": items}:
            parts = {"items": _from_json_schema(items)}
        case {"type": "object", "properties": dict(fields)} if all(map(_has_index, fields.values())):
            ordered = sorted(fields.items(), key=lambda pair: pair[1]["connect.index"])
            parts = {"fields": [_from_json_schema(each) | {"field": name} for name, each in ordered]}
        case {"type": "boolean" | "integer" | "number" | "string"}:
            parts = {}
        case _:
            raise _NotFromConnect
    return parts | {
        "type": schema.get("connect.type") or _FROM_JSON_SCHEMA.get(schema["type"], schema["type"]),
        "name": schema.get("title"),
        "parameters": schema.get("connect.parameters"),
        "default": schema.get("default"),
    }
