"""Parses a JSON Schema, of any draft, into the type tree. Keywords that only constrain values are ignored."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from headrace.decode.json.values import JSON_NAMES, json_type_of
from headrace.decode.types import NULL, Array, Field, Map, Primitive, Record, Type, Union, Untyped
from headrace.errors import SchemaError
from headrace.features.naming import MAX_FEATURES, MAX_NESTING

UNTITLED = "object"

_KINDS = {"boolean": "boolean", "integer": "long", "number": "double", "string": "string"}
_ANY = "any"
_IMPLIED_TYPES = {"properties": "object", "additionalProperties": "object", "items": "array"}
_TYPE_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *_IMPLIED_TYPES}
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), list),
    "type": str | list,
    "$ref": str,
    "properties": dict,
}
# Finding a feature takes a few steps too, so the limit is more than a feature's own steps.
_STEPS_PER_FEATURE = 20
_MAX_STEPS = 30 * MAX_FEATURES

Schema = dict[str, Any]
Parts = list[Schema]
"""Schemas that all describe the same value."""
_Ancestors = tuple[frozenset[int], ...]
"""The objects and arrays around a value, each identified by the ids of the schemas that describe it."""


def parse_json_schema(documents: Sequence[tuple[str, Any]]) -> Type:
    """The last document is the schema, and the others are there for it to refer to."""
    keys: list[str] = []
    try:
        return _JsonSchemaParser(_References(documents), keys).parse([documents[-1][1]], ())
    except SchemaError as error:
        raise SchemaError(f"at {'.'.join(keys)}: {error}" if keys else str(error)) from None
    except RecursionError:
        raise SchemaError(f"the schema is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise SchemaError(f"the schema has an invalid $id or $ref: {error}") from None


def render_json_schema(schema: Type, ancestors: tuple[Record, ...] = ()) -> Schema:
    """A JSON Schema with no references, which parses to the same features."""
    match schema:
        case Union():
            return {"anyOf": [render_json_schema(branch, ancestors) for branch in schema.branches]}
        case Array():
            return {"type": "array", "items": render_json_schema(schema.items, ancestors)}
        case Map():
            return {"type": "object", "additionalProperties": render_json_schema(schema.values, ancestors)}
        case Record() if schema not in ancestors:
            properties = {
                field.name: render_json_schema(field.type, (*ancestors, schema))
                | ({"enum": list(field.constants)} if field.constants else {})
                for field in schema.fields
            }
            return {
                "type": "object",
                "title": schema.full_name,
                "properties": properties,
                "required": [*properties],
            }
        case Untyped() if schema.json_type is object:
            return {"allOf": []}
        case Untyped() if schema.json_type is list:
            return {"type": "array", "prefixItems": []}
    return {"type": "null" if schema.kind == "null" else JSON_NAMES[json_type_of(schema)]}


def allows_anything(schema: Type) -> bool:
    return _same(schema, Union([Untyped(), NULL], [_ANY, "null"]))


class _JsonSchemaParser:
    def __init__(self, references: "_References", keys: list[str]) -> None:
        """`keys` is kept up to date as the path to the current property, so that an error can name it."""
        self._references, self._keys = references, keys
        self._names: dict[int, str] = {}
        self._steps = 0

    def parse(self, schemas: list[Any], ancestors: _Ancestors, optional: bool = False) -> Type:
        """The type of a value that all the schemas describe."""
        branches: list[Type] = []
        names: list[str] = []
        nullable = optional
        for parts in self._alternatives({"allOf": schemas}, 0):
            for type_name in _type_names(parts):
                nullable |= type_name in ("null", _ANY)
                if type_name == "null":
                    continue
                branch = self._branch(type_name, parts, ancestors)
                self._count_work(len(branches))
                if not any(_same(branch, earlier) for earlier in branches):
                    branches.append(branch)
                    names.append(branch.full_name if isinstance(branch, Record) else type_name)
                    self._count_work(_STEPS_PER_FEATURE if isinstance(branch, Primitive | Untyped) else 0)
        names = _numbered(names)
        if nullable or not branches:
            branches.append(NULL)
            names.append("null")
        return branches[0] if len(branches) == 1 else Union(branches, names)

    def _alternatives(self, schema: Any, depth: int) -> list[Parts]:
        """Expand `$ref`, `allOf`, `anyOf` and `oneOf` into alternatives, of which a value matches one."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        _check_keywords(schema)
        if depth > MAX_NESTING:
            raise SchemaError(f"the schema's $refs form a loop, or nest past the limit of {MAX_NESTING}")
        choices = [[each] for each in schema.get("allOf", ())]
        choices += [schema[key] for key in ("anyOf", "oneOf") if _gives_types(schema.get(key, ()))]
        if "$ref" in schema:
            target = self._references.follow(schema)
            self._names[id(target)] = schema["$ref"].rpartition("/")[2].strip("#").partition(".")[0]
            choices.insert(0, [target])
        alternatives = [[schema]]
        for choice in choices:
            options = [parts for each in choice for parts in self._alternatives(each, depth + 1)]
            self._count_work(len(alternatives) * len(options))
            alternatives = [parts + more for parts in alternatives for more in options]
        return alternatives

    def _branch(self, type_name: str, parts: Parts, ancestors: _Ancestors) -> Type:
        if type_name in _KINDS:
            return Primitive(_KINDS[type_name])
        if type_name == _ANY:
            return Untyped()
        identity = frozenset(id(part) for part in parts if part.keys() & _IMPLIED_TYPES.keys())
        if identity in ancestors:
            return Untyped(list if type_name == "array" else dict)
        inner = (*ancestors, identity)
        return self._array(parts, inner) if type_name == "array" else self._object(parts, inner)

    def _array(self, parts: Parts, ancestors: _Ancestors) -> Type:
        items = _values(parts, "items")
        is_tuple = _values(parts, "prefixItems") or any(isinstance(each, list) for each in items)
        return Untyped(list) if is_tuple else Array(self.parse(items, ancestors))

    def _object(self, parts: Parts, ancestors: _Ancestors) -> Type:
        properties: dict[str, list[Any]] = {}
        for declared in _values(parts, "properties"):
            for key, schema in declared.items():
                properties.setdefault(key, []).append(schema)
        if not properties:
            values = [each for each in _values(parts, "additionalProperties") if _gives_types([each])]
            is_map = values and not _values(parts, "patternProperties")
            return Map(self.parse(values, ancestors)) if is_map else Untyped(dict)
        required = {str(key) for keys in _values(parts, "required") if isinstance(keys, list) for key in keys}
        fields = []
        for key, schemas in properties.items():
            self._keys.append(key)
            field_type = self.parse(schemas, ancestors, key not in required)
            fields.append(Field(key, field_type, constants=self._constants(schemas)))
            self._keys.pop()
        return Record(self._name(parts), (), fields)

    def _constants(self, schemas: list[Any]) -> tuple[Any, ...]:
        schemas = [*schemas, *(self._references.follow(each) for each in schemas if _values([each], "$ref"))]
        only_choices = [choices[0] for choices in _values(schemas, "enum") if len(choices) == 1]
        return tuple(each for each in (_values(schemas, "const") + only_choices)[:1] if each is not None)

    def _name(self, parts: Parts) -> str:
        names = (self._names.get(id(part)) or part.get("title") for part in parts if "properties" in part)
        return str(next(filter(None, names), UNTITLED))

    def _count_work(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")


def _check_keywords(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise SchemaError(f"a JSON Schema is an object or a boolean, not {JSON_NAMES[type(schema)]}")
    for keyword, expected in _KEYWORD_TYPES.items():
        if keyword in schema and not isinstance(schema[keyword], expected):
            raise SchemaError(f"the keyword {keyword!r} cannot be {JSON_NAMES[type(schema[keyword])]}")


def _values(parts: Iterable[Any], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if isinstance(part, dict) and keyword in part]


def _gives_types(schemas: Iterable[Any]) -> bool:
    return any(isinstance(schema, dict) and schema.keys() & _TYPE_KEYWORDS for schema in schemas)


def _type_names(parts: Parts) -> list[str]:
    """The types that all the parts allow. Where none says, other keywords imply them."""
    declared = [_declared_types(part) for part in parts if "type" in part]
    if declared:
        names = [name for names in declared for name in names]
        return [name for name in dict.fromkeys(names) if all(_allows(each, name) for each in declared)]
    listed = _values(parts, "const") + [value for values in _values(parts, "enum") for value in values]
    names = [JSON_NAMES[type(value)] for value in listed]
    names = [name for name in names if name != "integer"] if "number" in set(names) else names
    names += [name for keyword, name in _IMPLIED_TYPES.items() if _values(parts, keyword)]
    return list(dict.fromkeys(names)) or [_ANY]


def _declared_types(part: Schema) -> list[str]:
    names = part["type"] if isinstance(part["type"], list) else [part["type"]]
    for name in names:
        if name not in JSON_NAMES.values():
            raise SchemaError(f"{name!r} is not a JSON Schema type. Use {', '.join(JSON_NAMES.values())}")
    return [*names, "null"] if part.get("nullable") is True else names


def _allows(names: list[str], name: str) -> bool:
    return name in names or (name == "integer" and "number" in names)


def _numbered(names: list[str]) -> list[str]:
    """Branches that share a name are told apart by their position in the union."""
    uses = Counter(names)
    return [f"{name}-{index}" if uses[name] > 1 else name for index, name in enumerate(names)]


def _same(one: Type | Field, other: Type | Field) -> bool:
    """Whether the two have one structure. A record's name counts only as the name of a branch inside them."""
    match one, other:
        case Record(), Record():
            return len(one.fields) == len(other.fields) and all(map(_same, one.fields, other.fields))
        case Field(), Field():
            return (one.name, one.constants) == (other.name, other.constants) and _same(one.type, other.type)
        case Union(), Union():
            return one.names == other.names and all(map(_same, one.branches, other.branches))
        case Array(), Array():
            return _same(one.items, other.items)
        case Map(), Map():
            return _same(one.values, other.values)
    return vars(one) == vars(other)


class _References:
    """Follows `$ref` among the given documents. Nothing is ever fetched."""

    def __init__(self, documents: Iterable[tuple[str, Any]]) -> None:
        """A document is known by its name (a file's, or a registry reference's) and by its `$id`."""
        self._by_address: dict[str, Any] = {}
        self._bases: dict[int, str] = {}
        for name, document in documents:
            self._by_address[name] = document
            self._index(document, name)

    def follow(self, schema: Schema) -> Any:
        reference = schema["$ref"]
        address = _joined(self._bases.get(id(schema), ""), reference)
        file_name = reference.rpartition("/")[2] if not reference.startswith("#") else address
        for candidate in (address, reference, file_name):
            if (target := self._find(candidate)) is not None:
                return target
        raise SchemaError(
            f"$ref {reference!r} is not among the schema's files or registry references, and is never fetched"
        )

    def _find(self, address: str) -> Any:
        document, fragment = urldefrag(address)
        if not fragment.startswith("/"):
            return self._by_address.get(address.removesuffix("#"))
        target = self._by_address.get(document)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for item in node:
                self._index(item, base)
        if not isinstance(node, dict):
            return
        if isinstance(own := node.get("$id", node.get("id")), str):
            address = _joined(base, own).removesuffix("#")
            self._by_address[address] = node
            base = urldefrag(address).url
        if isinstance(anchor := node.get("$anchor"), str):
            self._by_address[f"{base}#{anchor}"] = node
        self._bases[id(node)] = base
        for keyword, value in node.items():
            if keyword in _NAMED_SCHEMA_KEYWORDS and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _DATA_KEYWORDS:
                self._index(value, base)


def _joined(base: str, reference: str) -> str:
    """`urljoin` alone drops a base such as `urn:orders`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
