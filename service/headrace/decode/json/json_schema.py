"""Parses a JSON Schema, of any draft, into the type tree. Keywords that only constrain values are ignored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from headrace.decode.json.new_fields import fit_new_fields
from headrace.decode.json.references import References
from headrace.decode.json.values import JSON_NAMES
from headrace.decode.types import (
    NULL,
    Array,
    Field,
    Map,
    Primitive,
    Record,
    Type,
    Union,
    Untyped,
    branch_types,
    descendants,
    is_nullable,
    or_null,
    sole_type,
)
from headrace.errors import SchemaError
from headrace.features.feature import LogicalType
from headrace.features.naming import MAX_FEATURES, MAX_NESTING

UNTITLED = "object"

_KINDS = {"boolean": "boolean", "integer": "long", "number": "double", "string": "string"}
_ANY = "any"
TYPE_MARKER, NAME_MARKER = "x-headrace-type", "x-headrace-name"
TIMESTAMP, JSON_TEXT = "timestamp", "json"
_IMPLIED_TYPES = {"properties": "object", "additionalProperties": "object", "items": "array"}
_TYPE_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", TYPE_MARKER, *_IMPLIED_TYPES}
_KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum"), list),
    "type": str | list,
    **dict.fromkeys(("$ref", TYPE_MARKER, NAME_MARKER), str),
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
    """The last document is the schema, and the others are there for it to refer to.

    What the first release did not read is `opt_in`, and is left out if it would make the schema unusable.
    """
    try:
        return _parse(documents, with_opt_in=True)
    except _OptInError:
        return _parse(documents, with_opt_in=False)


class _OptInError(Exception):
    """The schema is unusable, and may be usable without what is `opt_in`."""


def _parse(documents: Sequence[tuple[str, Any]], with_opt_in: bool) -> Type:
    keys: list[str] = []
    try:
        return _JsonSchemaParser(References(documents), keys, with_opt_in).parse_root(documents[-1][1])
    except SchemaError as error:
        raise SchemaError(f"at {'.'.join(keys)}: {error}" if keys else str(error)) from None
    except RecursionError:
        raise SchemaError(f"the schema is nested past the limit of {MAX_NESTING} levels") from None
    except ValueError as error:
        raise SchemaError(f"the schema has an invalid $id or $ref: {error}") from None


def allows_anything(schema: Type) -> bool:
    return _same(schema, Union([Untyped(), NULL], [_ANY, "null"]))


class _JsonSchemaParser:
    def __init__(self, references: References, keys: list[str], with_opt_in: bool) -> None:
        """`keys` is kept up to date as the path to the current property, so that an error can name it."""
        self._references, self._keys, self._with_opt_in = references, keys, with_opt_in
        self._names: dict[int, str] = {}
        self._declarations: dict[Field, list[list[Any]]] = {}
        """The schemas of each field, for each of the records that were merged into its own."""
        self._steps = 0
        self._has_met_opt_in = False

    def parse_root(self, document: Any) -> Type:
        try:
            return self._completed(self._parse([document], ()))
        except (SchemaError, RecursionError, ValueError):
            if self._has_met_opt_in:
                raise _OptInError from None
            raise

    def _completed(self, schema: Type) -> Type:
        self._has_met_opt_in = self._with_opt_in
        parts = list(descendants(schema))
        for union in (each for each in parts if isinstance(each, Union) and self._with_opt_in):
            self._mark_tags(union.branches)
        if added := {each for each in parts if isinstance(each, Field) and each.opt_in}:
            fit_new_fields(schema, added)
        return schema

    def _parse(self, schemas: list[Any], ancestors: _Ancestors, optional: bool = False) -> Type:
        """The type of a value that all the schemas describe."""
        branches: list[Type] = []
        names: list[str] = []
        nullable, says_nullable = optional, False
        for parts in self._alternatives({"allOf": schemas}, 0):
            says_nullable |= any(each is True for each in _values(parts, "nullable"))
            for type_name in _type_names(parts):
                nullable |= type_name in ("null", _ANY)
                if type_name == "null":
                    continue
                branch = self._branch(type_name, parts, ancestors)
                self._count_work(len(branches))
                if twin := next((earlier for earlier in branches if _same(branch, earlier)), None):
                    self._absorb(twin, branch)
                else:
                    branches.append(branch)
                    names.append(branch.full_name if isinstance(branch, Record) else type_name)
                    self._count_work(_STEPS_PER_FEATURE if isinstance(branch, Primitive | Untyped) else 0)
        names = _numbered(names)
        if nullable or not branches:
            return Union([*branches, NULL], [*names, "null"]) if branches else NULL
        if says_nullable and ancestors and self._with_opt_in:  # At the top it would rename every feature.
            return Union([*branches, NULL], [*names, "null"], opt_in=True)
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
        if type_name == TIMESTAMP:
            is_number = any("integer" in _declared_types(part) for part in parts if "type" in part)
            return Primitive("long", time=LogicalType.TIMESTAMP_MILLIS, is_time_text=not is_number)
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
        return Untyped(list) if is_tuple else Array(self._parse(items, ancestors))

    def _object(self, parts: Parts, ancestors: _Ancestors) -> Type:
        others = [each for each in _values(parts, "additionalProperties") if _gives_types([each])]
        others = [] if _values(parts, "patternProperties") else others
        if not (fields := self._fields(parts, ancestors)):
            return Map(self._parse(others, ancestors)) if others else Untyped(dict)
        record = Record(self._name(parts), (), fields)
        if self._with_opt_in and (others or _values(parts, "then") or _values(parts, "else")):
            self._has_met_opt_in = True
            for conditional in self._conditionals(parts, 0):
                self._absorb(record, Record(UNTITLED, (), self._fields(conditional, ancestors)), False)
            if others:
                name = _feature_name(others)  # Whoever names it has asked for it.
                record.extra = Field(
                    "", Map(self._parse(others, ancestors)), opt_in=not name, feature_name=name
                )
        return record

    def _fields(self, parts: Parts, ancestors: _Ancestors) -> list[Field]:
        properties: dict[str, list[Any]] = {}
        for declared in _values(parts, "properties"):
            for key, schema in declared.items():
                properties.setdefault(key, []).append(schema)
        required = {str(key) for keys in _values(parts, "required") if isinstance(keys, list) for key in keys}
        fields = []
        for key, schemas in properties.items():
            self._keys.append(key)
            field = Field(key, self._parse(schemas, ancestors, key not in required))
            field.constants, field.feature_name = self._constant(schemas), _feature_name(schemas)
            self._declarations[field] = [schemas]
            fields.append(field)
            self._keys.pop()
        return fields

    def _conditionals(self, parts: Parts, depth: int) -> Iterator[Parts]:
        """What `then` and `else` say of an object. No `if` is evaluated, so any of them may apply."""
        for schema in _values(parts, "then") + _values(parts, "else"):
            for alternative in self._alternatives(schema, depth):
                self._count_work(1)
                yield alternative
                yield from self._conditionals(alternative, depth + 1)

    def _absorb(self, ours: Type, theirs: Type, is_twin: bool = True) -> None:
        """Give our records the fields that only theirs have. The features that we have stay as they are."""
        match sole_type(ours) or ours, sole_type(theirs) or theirs:
            case Record() as record, Record() as other:
                fields = {field.name: field for field in record.fields}
                for field in other.fields:
                    if (known := fields.get(field.name)) is None:
                        record.fields.append(_conditional(field))
                    else:
                        self._absorb_field(known, field, is_twin)
                record.extra = record.extra or (other.extra if is_twin else None)
            case (Array(one), Array(another)) | (Map(one), Map(another)):
                self._absorb(one, another, is_twin)
            case Union() as union, Union() as other if is_twin and _same(union, other):
                for one, another in zip(union.branches, other.branches, strict=False):
                    self._absorb(one, another)

    def _absorb_field(self, ours: Field, theirs: Field, is_twin: bool) -> None:
        if is_twin:
            self._declarations[ours] += self._declarations[theirs]
            if isinstance(theirs.type, Union) and theirs.type.opt_in and not is_nullable(ours.type):
                ours.type = replace(theirs.type, branches=[*branch_types(ours.type), NULL])
        if ours.opt_in:
            ours.type = _either(ours.type, theirs.type)
        self._absorb(ours.type, theirs.type, is_twin)

    def _constant(self, schemas: list[Any]) -> tuple[Any, ...]:
        """Records that differ in this are separate branches. Those that differ in a longer enum are one."""
        schemas = [*schemas, *(self._references.follow(each) for each in schemas if _values([each], "$ref"))]
        only_choices = [choices[0] for choices in _values(schemas, "enum") if len(choices) == 1]
        return tuple(each for each in (_values(schemas, "const") + only_choices)[:1] if each is not None)

    def _mark_tags(self, branches: Iterable[Type]) -> None:
        """Give `constants` to the fields whose values tell these records apart."""
        by_key: dict[str, list[Field]] = {}
        for record in map(sole_type, branches):
            for field in record.fields if isinstance(record, Record) else ():
                by_key.setdefault(field.name, []).append(field)
        for fields in by_key.values():
            if len(fields) > 1 and not any(field.opt_in for field in fields):
                allowed = list(map(self._allowed_values, fields))
                if len(set(map(frozenset, allowed))) > 1:
                    for field, values in zip(fields, allowed, strict=True):
                        field.constants = values or field.constants
                self._mark_tags(field.type for field in fields)

    def _allowed_values(self, field: Field) -> tuple[Any, ...]:
        """Empty if it may have any."""
        allowed: list[Any] = []
        for schemas in self._declarations[field]:
            for parts in self._alternatives({"allOf": schemas}, 0):
                lists = [[each] for each in _values(parts, "const")] + _values(parts, "enum")
                if _type_names(parts) == ["null"]:
                    continue
                if not lists or any(isinstance(each, list | dict) for values in lists for each in values):
                    return ()
                in_all = set.intersection(*map(set, lists))
                allowed += [each for each in lists[0] if each in in_all and each is not None]
        return tuple(dict.fromkeys(allowed))

    def _name(self, parts: Parts) -> str:
        names = (self._names.get(id(part)) or part.get("title") for part in parts if "properties" in part)
        return str(next(filter(None, names), UNTITLED))

    def _count_work(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError(f"the schema expands past the limit of {MAX_FEATURES:,} features")


def _conditional(field: Field) -> Field:
    """Where its condition does not hold, the key may be missing, or hold an object with other keys."""
    for each in descendants(field.type):
        if isinstance(each, Record):
            for inner in each.fields:
                inner.type, inner.opt_in = or_null(inner.type), True
    field.type, field.opt_in, field.constants = or_null(field.type), True, ()
    return field


def _either(ours: Type, theirs: Type) -> Type:
    """A type for the values of both. Records are merged afterwards."""
    one, other = sole_type(ours), sole_type(theirs)
    either: Type
    match one, other:
        case _ if _same(or_null(ours), or_null(theirs)) or theirs.kind == "null" or allows_anything(theirs):
            return ours
        case Record(), Record():
            return ours
        case Array() as array, Array(items):
            either = Array(_either(array.items, items))
        case Primitive("long" | "double", time=None), Primitive("long" | "double", time=None):
            either = Primitive("long" if one.kind == other.kind == "long" else "double")
        case _:
            either = one if one and other and _same(one, other) else Untyped()
    is_optional = is_nullable(ours) or is_nullable(theirs) or isinstance(either, Untyped)
    return or_null(either) if is_optional else either


def _feature_name(schemas: list[Any]) -> str | None:
    return next(iter(_values(schemas, NAME_MARKER)), None)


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
    for marker in _values(parts, TYPE_MARKER):
        if marker not in (TIMESTAMP, JSON_TEXT):
            raise SchemaError(f"{TYPE_MARKER} is {TIMESTAMP} or {JSON_TEXT}, not {marker!r}")
        is_optional = declared and all("null" in each for each in declared)
        return [_ANY] if marker == JSON_TEXT else [TIMESTAMP, "null"] if is_optional else [TIMESTAMP]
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
    """Whether the two have one structure. A record's name counts only as the name of a branch inside them.

    It decides the names of features, so nothing that is `opt_in` counts.
    """
    match _without_opt_in(one), _without_opt_in(other):
        case Record() as first, Record() as second:
            ours, theirs = ([field for field in each.fields if not field.opt_in] for each in (first, second))
            return len(ours) == len(theirs) and all(map(_same, ours, theirs))
        case Field() as first, Field() as second:
            is_alike = (first.name, first.constants) == (second.name, second.constants)
            return is_alike and _same(first.type, second.type)
        case Union() as first, Union() as second:
            return first.names == second.names and all(map(_same, first.branches, second.branches))
        case (Array(inner), Array(other_inner)) | (Map(inner), Map(other_inner)):
            return _same(inner, other_inner)
        case first, second:
            return vars(first) == vars(second)


def _without_opt_in(schema: Type | Field) -> Type | Field:
    if isinstance(schema, Union) and schema.opt_in:
        return sole_type(schema) or Union(schema.branches[:-1], schema.names[:-1])
    return schema
