"""Writes the type tree as a JSON Schema."""

from headrace.decode.json.json_schema import JSON_TEXT, NAME_MARKER, TIMESTAMP, TYPE_MARKER, UNTITLED, Schema
from headrace.decode.json.values import JSON_NAMES, json_type_of
from headrace.decode.types import (
    Array,
    Field,
    Map,
    Primitive,
    Record,
    Type,
    Union,
    Untyped,
    is_nullable,
    sole_type,
)
from headrace.features.feature import LogicalType


def render_json_schema(schema: Type, ancestors: tuple[Record, ...] = ()) -> Schema:
    """A JSON Schema with no references, which parses to the same features. People read and edit it."""
    match schema:
        case Union():
            return _render_union(schema, ancestors)
        case Array():
            return {"type": "array", "items": render_json_schema(schema.items, ancestors)}
        case Map():
            return {"type": "object", "additionalProperties": render_json_schema(schema.values, ancestors)}
        case Record() if schema not in ancestors:
            return _render_record(schema, (*ancestors, schema))
        case Untyped() if schema.json_type is object:
            return {TYPE_MARKER: JSON_TEXT}
        case Untyped() if schema.json_type is list:
            return {"type": "array", "prefixItems": []}
        case Primitive(is_time_text=True):
            return {"type": "string", "format": "date-time", TYPE_MARKER: TIMESTAMP}
        case Primitive(time=LogicalType.TIMESTAMP_MILLIS):
            return {"type": "integer", TYPE_MARKER: TIMESTAMP}
    return {"type": "null" if schema.kind == "null" else JSON_NAMES[json_type_of(schema)]}


def _render_union(union: Union, ancestors: tuple[Record, ...]) -> Schema:
    if (only := sole_type(union)) is None or not is_nullable(union):
        return {"anyOf": [render_json_schema(branch, ancestors) for branch in union.branches]}
    rendered = render_json_schema(only, ancestors)
    return rendered | {"type": [rendered["type"], "null"]} if "type" in rendered else rendered


def _render_record(record: Record, ancestors: tuple[Record, ...]) -> Schema:
    def render(field: Field, schema: Type) -> Schema:
        keywords = {"enum": list(field.constants), NAME_MARKER: field.feature_name}
        return render_json_schema(schema, ancestors) | {key: each for key, each in keywords.items() if each}

    rendered: Schema = {"type": "object"}
    if record.full_name != UNTITLED:
        rendered["title"] = record.full_name
    # A key that is not required is nullable without saying so.
    rendered["properties"] = {
        field.name: render(field, sole_type(field.type) or field.type) for field in record.fields
    }
    if required := [field.name for field in record.fields if not is_nullable(field.type)]:
        rendered["required"] = required
    if record.extra and isinstance(record.extra.type, Map):
        rendered["additionalProperties"] = render(record.extra, record.extra.type.values)
    return rendered
