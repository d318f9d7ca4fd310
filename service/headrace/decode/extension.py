"""Extends a reader's type tree with what a writer has added, and finds the fields that older rows lack."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, Literal

from headrace.decode.avro.encoding import encode_default
from headrace.decode.avro.schema import branch_names
from headrace.decode.resolution import best_match, pair_fields
from headrace.decode.types import (
    NO_DEFAULT,
    NULL,
    Array,
    Enum,
    Field,
    Fixed,
    Map,
    Named,
    Node,
    Record,
    Type,
    Union,
    Untyped,
    branch_types,
    descendants,
    is_nullable,
)

Dialect = Literal["avro", "avro-for-json", "json-schema"]
"""The language in which the reader will be stored. JSON messages name their fields, and know no aliases."""


def extend_type(reader: Type, writer: Type, dialect: Dialect, adds_top_level_types: bool) -> None:
    """Change `reader` in place. Each of its features keeps its name and type, and at most gains a mask.

    The writer's tree is used up. What cannot be added under that rule is left for the compiler to refuse.
    """
    extension = _Extension(reader, dialect)
    extension.branches(reader, writer, adds=adds_top_level_types and isinstance(writer, Union))
    extension.finish()


def share_no_field(first: Type, second: Type) -> bool:
    """Whether two records under different names are unrelated, and not one record that was renamed."""
    if not (isinstance(first, Record) and isinstance(second, Record)):
        return False
    return first.full_name != second.full_name and not pair_fields(second.fields, first.fields)


class _Extension:
    def __init__(self, reader: Type, dialect: Dialect) -> None:
        self._dialect = dialect
        self._named = {each.full_name: each for each in descendants(reader) if isinstance(each, Named)}
        self._imported: dict[Type, Type] = {}
        self._seen: set[tuple[Record, Record]] = set()
        self._pending: list[tuple[Record, Record]] = []
        """Records are extended one after another, since they may contain each other."""
        self._need_default: list[Field] = []

    def finish(self) -> None:
        while self._pending:
            self._record(*self._pending.pop(0))
        for field in self._need_default:  # Last, since a record's default depends on those of its fields.
            if self._dialect == "json-schema" or encode_default(field) is None:
                field.type, field.default = _nullable(field.type, first=True), None

    def branches(self, read: Type, written: Type, adds: bool = True) -> None:
        """Extend the types that a value can have. Only a union of several can gain another."""
        ours, theirs = _non_null(read), _non_null(written)
        for name, branch in theirs.items():
            match = self._counterpart(name, branch, ours, len(theirs))
            if match is not None and not _would_be_rounded(branch, ours, theirs):
                self._pair(match, branch)
            elif adds and isinstance(read, Union) and len(ours) > 1:
                self._add_branch(read, name, branch)

    def _value(self, read: Type, written: Type, has_default: bool = False) -> Type:
        if not _non_null(read) and _non_null(written) and self._can_store(written):
            return _nullable(self._import(written), first=True)
        self.branches(read, written)
        return _nullable(read, first=not has_default) if is_nullable(written) else read

    def _counterpart(self, name: str, written: Type, ours: dict[str, Type], rivals: int) -> Type | None:
        choices = list(ours.values())
        if len(choices) == rivals == 1 and choices[0].kind == written.kind:
            return choices[0]
        if name in ours and ours[name].kind == written.kind and self._dialect == "json-schema":
            return ours[name]
        index = best_match(written, choices, lenient=True)
        return None if index is None else choices[index]

    def _pair(self, read: Type, written: Type) -> None:
        match read, written:
            case Record(), Record() if (read, written) not in self._seen:
                self._seen.add((read, written))
                self._pending.append((read, written))
                is_renamed = best_match(written, [read], lenient=False) is None
                self._add_aliases(read, *written.aliases, *[written.full_name] * is_renamed)
            case Array(), Array():
                read.items = self._value(read.items, written.items)
            case Map(), Map():
                read.values = self._value(read.values, written.values)

    def _record(self, read: Record, written: Record) -> None:
        pairs = self._pair_fields(read, written)
        still_written, names = set(pairs.values()), {field.name for field in read.fields}
        self._need_default += [field for field in read.fields if field not in still_written]
        for field in written.fields:
            if ours := pairs.get(field.name):
                self._add_aliases(ours, *field.aliases)
                has_default = ours.default is not NO_DEFAULT and ours.default is not None
                ours.type = self._value(ours.type, field.type, has_default)
                ours.constants = _grown_constants(ours.constants, field.constants)
            elif field.name not in names and self._can_store(field.type):
                read.fields.append(added := replace(field, type=self._import(field.type)))
                self._need_default.append(added)
        if read.extra and written.extra:
            self._pair(read.extra.type, written.extra.type)
        elif self._dialect == "json-schema":
            read.extra = read.extra or written.extra

    def _pair_fields(self, read: Record, written: Record) -> dict[str, Field]:
        if self._dialect != "avro":
            names = {field.name for field in written.fields}
            return {field.name: field for field in read.fields if field.name in names}
        pairs = pair_fields(written.fields, read.fields)
        paired = set(pairs.values())
        unpaired = {
            name: each for each in read.fields if each not in paired for name in (each.name, *each.aliases)
        }
        for field in written.fields:  # A writer that renames a field names the old one as an alias.
            former = (unpaired[name] for name in field.aliases if name in unpaired)
            if field.name not in pairs and (
                renamed := next((each for each in former if each not in paired), None)
            ):
                pairs[field.name] = renamed
                paired.add(renamed)
                self._add_aliases(renamed, field.name)
        return pairs

    def _add_aliases(self, read: Record | Field, *names: str) -> None:
        own = read.name if isinstance(read, Field) else read.full_name
        if self._dialect == "avro":
            read.aliases = tuple(name for name in dict.fromkeys([*read.aliases, *names]) if name != own)

    def _add_branch(self, union: Union, name: str, written: Type) -> None:
        """Unless it would change what the other branches are called."""
        if self._dialect == "json-schema":
            base = written.full_name if isinstance(written, Record) else name
            is_taken = any(base in (each, each.rpartition("-")[0]) for each in union.names)
        else:
            *others, name = branch_names([*union.branches, written])
            is_taken = others != union.names or name in others
        if not is_taken and self._can_store(written):
            union.branches.append(self._import(written))
            union.names.append(name)

    def _can_store(self, written: Type) -> bool:
        is_untyped = (isinstance(each, Untyped) for each in descendants(written))
        return self._dialect == "json-schema" or not any(is_untyped)

    def _import(self, written: Type) -> Type:
        """The writer's type as a part of the reader, where each name may stand for one type only."""
        match written:
            case _ if self._dialect == "json-schema":
                return written
            case Array():
                return Array(self._import(written.items))
            case Map():
                return Map(self._import(written.values))
            case Union():
                return Union(list(map(self._import, written.branches)), list(written.names))
            case Record() | Enum() | Fixed():
                return self._imported.get(written) or self._import_named(written)
        return written

    def _import_named(self, written: Record | Enum | Fixed) -> Type:
        match self._named.get(written.full_name), written:
            case Record() as ours, Record():
                self._pair(ours, written)
                return ours
            case Enum() as ours, Enum():
                ours.symbols = list(dict.fromkeys([*ours.symbols, *written.symbols]))
                return ours
        names = (f"{written.full_name}{number or ''}" for number in count())
        copy = replace(written, full_name=next(name for name in names if name not in self._named))
        if copy.full_name != written.full_name:
            copy.aliases = (*copy.aliases, written.full_name)
        self._named[copy.full_name] = self._imported[written] = copy
        if isinstance(copy, Record):
            copy.fields = [replace(field, type=self._import(field.type)) for field in copy.fields]
        return copy


def _grown_constants(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tag may gain values. Those that share none with ours are another record's."""
    is_same_tag = not ours or any(each in ours for each in theirs)
    return (*ours, *(each for each in theirs if each not in ours)) if is_same_tag else ours


def _would_be_rounded(written: Type, ours: dict[str, Type], theirs: dict[str, Type]) -> bool:
    """Whether a whole number would be promoted, though its writer keeps it apart from floats."""
    holders = {"int": ("int", "long"), "long": ("long",)}.get(written.kind)
    has_floats = any(each.kind in ("float", "double") for each in theirs.values())
    return holders is not None and has_floats and all(each.kind not in holders for each in ours.values())


def _non_null(schema: Type) -> dict[str, Type]:
    """By the name of its branch."""
    names = schema.names if isinstance(schema, Union) else branch_names([schema])
    return {name: each for name, each in zip(names, branch_types(schema), strict=True) if each.kind != "null"}


def _nullable(schema: Type, first: bool) -> Type:
    """Avro wants the branch of a field's default `first`."""
    if is_nullable(schema):
        return schema
    names, branches = list(_non_null(schema)), branch_types(schema)
    return Union([NULL, *branches], ["null", *names]) if first else Union([*branches, NULL], [*names, "null"])


def new_fields(node: Node, existing: Collection[str]) -> Iterator[tuple[Field, Node]]:
    """The outermost fields that give no existing feature. Each node is outside every array and mask.

    A record that is always there, and has no default of its own, stands for its fields.
    """
    for _, branch, mask in node.branches():
        is_always_there = mask is None and isinstance(branch.type, Record)
        if not (is_always_there or (mask and mask.name in existing) or _holds_any(branch, existing)):
            continue
        if isinstance(branch.type, Array | Map):
            yield from new_fields(branch.items(), existing)
        for field in branch.fields:
            child = branch.child(field)
            if _holds_any(child, existing) or (child.is_expanded_record and field.default is NO_DEFAULT):
                yield from new_fields(child, existing)
            else:
                yield field, child._replace(path=replace(child.path, levels=(), mask=None))


def allow_nulls(reader: Type, existing: Collection[str], wanted: Collection[str]) -> bool:
    """Make nullable, in place, the new fields that give a `wanted` feature. Return whether there were any."""
    fields = [field for field, node in new_fields(Node(reader), existing) if _holds_any(node, wanted)]
    required = [field for field in fields if not is_nullable(field.type) and field.default is NO_DEFAULT]
    for field in required:
        field.type, field.default = _nullable(field.type, first=True), None
    return bool(required)


def _holds_any(node: Node, names: Collection[str]) -> bool:
    return any(feature.name in names for feature in node.features())
