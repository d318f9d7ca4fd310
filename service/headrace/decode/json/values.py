"""The JSON type of each type in a schema."""

from types import NoneType

from headrace.decode.types import Branch, Node, Type, Untyped, decimal_of

JSON_NAMES: dict[type, str] = {
    NoneType: "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_JSON_TYPES: dict[str, type] = {
    "boolean": bool,
    **dict.fromkeys(("int", "long"), int),
    **dict.fromkeys(("float", "double"), float),
    **dict.fromkeys(("string", "bytes", "fixed", "enum"), str),
    "array": list,
    **dict.fromkeys(("map", "record"), dict),
}


def json_type_of(schema: Type) -> type:
    """The Python type of a parsed value, or `object` for any. The schema is neither a union nor null."""
    if isinstance(schema, Untyped):
        return schema.json_type
    return float if decimal_of(schema) else _JSON_TYPES[schema.kind]


def non_null_branches(node: Node) -> list[Branch]:
    return [branch for branch in node.branches() if branch.node.type.kind != "null"]
