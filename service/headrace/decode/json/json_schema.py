"""Reads a JSON Schema, of any draft, for its types. Keywords that only constrain values play no part."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from headrace.decode.json.references import References, Schema
from headrace.decode.json.shapes import (
    JSON_NAMES,
    Array,
    Kind,
    Map,
    Member,
    Opaque,
    Record,
    Scalar,
    Shape,
    Single,
    union_of,
)
from headrace.errors import SchemaError
from headrace.features.places import MAX_FEATURES, MAX_NESTING

_KINDS = {"boolean": Kind.BOOLEAN, "integer": Kind.LONG, "number": Kind.DOUBLE, "string": Kind.STRING}
_ANY = "any"
ANY_VALUE = union_of([(_ANY, Opaque())], nullable=True)
_IMPLIED_TYPES = {"properties": "object", "additionalProperties": "object", "items": "array"}
_GIVE_TYPES = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *_IMPLIED_TYPES}
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), list),
    "type": str | list,
    "$ref": str,
    "properties": dict,
}
# Finding a feature takes a few steps too, so there is room to spare.
_STEPS_PER_FEATURE = 20
_MAX_STEPS = 30 * MAX_FEATURES

Parts = list[Schema]
"""Schemas that all describe the same value."""
_Outer = tuple[frozenset[int], ...]
"""The objects and arrays around a value, each known by the schemas that describe it."""


def shape_of_json_schema(documents: Sequence[tuple[str, Any]]) -> Shape:
    """The last document is the schema, and the others are there for it to refer to."""
    keys: list[str] = []
    try:
        return _Translator(References(documents), keys).shape([documents[-1][1]], ())
    except SchemaError as error:
        raise SchemaError(f"at {'.'.join(keys)}: {error}" if keys else str(error)) from None
    except RecursionError:
        raise SchemaError(f"the schema is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise SchemaError(f"the schema has an invalid $id or $ref: {error}") from None


class _Translator:
    def __init__(self, references: References, keys: list[str]) -> None:
        """`keys` is kept as the path to the property in hand, for an error to name."""
        self._references, self._keys = references, keys
        self._names: dict[int, str] = {}
        self._steps = 0

    def shape(self, schemas: list[Any], outer: _Outer, optional: bool = False) -> Shape:
        branches: list[tuple[str, Single]] = []
        nullable = optional
        for parts in self._alternatives({"allOf": schemas}, 0):
            for type_name in _type_names(parts):
                nullable |= type_name in ("null", _ANY)
                if type_name == "null":
                    continue
                single = self._single(type_name, parts, outer)
                self._spend(len(branches))
                if all(single != earlier for _, earlier in branches):
                    branches.append((self._name(parts) if isinstance(single, Record) else type_name, single))
                    self._spend(_STEPS_PER_FEATURE if isinstance(single, Scalar | Opaque) else 0)
        return union_of(_numbered(branches), nullable or not branches)

    def _alternatives(self, schema: Any, depth: int) -> list[Parts]:
        """Multiply out `$ref`, `allOf`, `anyOf` and `oneOf`."""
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
            self._spend(len(alternatives) * len(options))
            alternatives = [parts + more for parts in alternatives for more in options]
        return alternatives

    def _single(self, type_name: str, parts: Parts, outer: _Outer) -> Single:
        if type_name in _KINDS:
            return Scalar(_KINDS[type_name])
        if type_name == _ANY:
            return Opaque()
        identity = frozenset(id(part) for part in parts if part.keys() & _IMPLIED_TYPES.keys())
        if identity in outer:
            return Opaque(list if type_name == "array" else dict)
        inner = (*outer, identity)
        return self._array(parts, inner) if type_name == "array" else self._object(parts, inner)

    def _array(self, parts: Parts, outer: _Outer) -> Single:
        items = _values(parts, "items")
        is_tuple = _values(parts, "prefixItems") or any(isinstance(each, list) for each in items)
        return Opaque(list) if is_tuple else Array(self.shape(items, outer))

    def _object(self, parts: Parts, outer: _Outer) -> Single:
        properties: dict[str, list[Any]] = {}
        for declared in _values(parts, "properties"):
            for key, schema in declared.items():
                properties.setdefault(key, []).append(schema)
        if not properties:
            values = [each for each in _values(parts, "additionalProperties") if _gives_types([each])]
            is_map = values and not _values(parts, "patternProperties")
            return Map(self.shape(values, outer)) if is_map else Opaque(dict)
        required = {str(key) for keys in _values(parts, "required") if isinstance(keys, list) for key in keys}
        members = []
        for key, schemas in properties.items():
            self._keys.append(key)
            shape = self.shape(schemas, outer, key not in required)
            members.append(Member(key, shape, constant=self._constant(schemas)))
            self._keys.pop()
        return Record(tuple(members))

    def _constant(self, schemas: list[Any]) -> Any:
        schemas = [*schemas, *(self._references.follow(each) for each in schemas if _values([each], "$ref"))]
        only_choices = [choices[0] for choices in _values(schemas, "enum") if len(choices) == 1]
        return next(iter(_values(schemas, "const") + only_choices), None)

    def _name(self, parts: Parts) -> str:
        names = (self._names.get(id(part)) or part.get("title") for part in parts if "properties" in part)
        return str(next(filter(None, names), "object"))

    def _spend(self, steps: int) -> None:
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
    return any(isinstance(schema, dict) and schema.keys() & _GIVE_TYPES for schema in schemas)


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


def _numbered(branches: list[tuple[str, Single]]) -> list[tuple[str, Single]]:
    """Branches that share a name are told apart by their position in the union."""
    uses = Counter(name for name, _ in branches)
    return [(f"{name}-{at}" if uses[name] > 1 else name, shape) for at, (name, shape) in enumerate(branches)]
