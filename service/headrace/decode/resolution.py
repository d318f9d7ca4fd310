"""Which of a reader's types and fields read which of a writer's, by the rules of the Avro specification."""

from collections.abc import Sequence

from headrace.decode.types import Field, Fixed, Named, Node, Type, decimal_of

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
# Beyond the specification: a dataset stores both sides of each of these as the same kind of feature.
_STORED_ALIKE = {
    "int": ("decimal",),
    "long": ("int", "decimal"),
    "double": ("float", "decimal"),
    "float": ("decimal",),
    "decimal": ("decimal", "double", "float"),
    "enum": ("enum", "string", "bytes"),
    "string": ("enum",),
    "fixed": ("fixed", "bytes"),
    "bytes": ("fixed",),
}
_SAME, _RENAMED, _PROMOTED, _ALIKE = range(4)


def best_match(written: Type, choices: Sequence[Type], lenient: bool) -> int | None:
    """The index of the same type, or else of a renamed one, or else of a promotion. Of equals, the first.

    If `lenient`, last comes any type whose feature can hold the writer's values.
    """
    ranks = [_rank(written, choice) for choice in choices]
    if lenient and all(rank is None for rank in ranks):
        alike = _STORED_ALIKE.get(_stored_kind(written), ())
        ranks = [_ALIKE if _stored_kind(choice) in alike else None for choice in choices]
    ranked = [(rank, index) for index, rank in enumerate(ranks) if rank is not None]
    return min(ranked)[1] if ranked else None


def _stored_kind(schema: Type) -> str:
    return "decimal" if decimal_of(schema) else schema.kind


def _rank(written: Type, read: Type) -> int | None:
    if decimal_of(read) and not decimal_of(written):
        return None  # There is no scale to read it under.
    if written.kind != read.kind:
        return _PROMOTED if read.kind in _PROMOTIONS.get(written.kind, ()) else None
    if isinstance(written, Fixed) and isinstance(read, Fixed) and written.size != read.size:
        return None
    if isinstance(written, Named) and isinstance(read, Named) and written.full_name != read.full_name:
        names = {name.rpartition(".")[2] for name in (read.full_name, *read.aliases)}
        return _RENAMED if written.short_name in names else None
    return _SAME


def pair_fields(written: Sequence[Field], read: Sequence[Field]) -> dict[str, Field]:
    """The reader's field for each writer's field that has one. A name comes before an alias."""
    unclaimed = {field.name for field in written}
    pairs = {field.name: field for field in read if field.name in unclaimed}
    unclaimed -= pairs.keys()
    for field in read:
        alias = next((alias for alias in field.aliases if alias in unclaimed), None)
        if alias is not None and pairs.get(field.name) is not field:
            pairs[alias] = field
            unclaimed.remove(alias)
    return pairs


def exclusion(node: Node) -> str:
    """The remedy that leaves out every feature at or under a node."""
    name = node.path.name
    is_leaf = any(feature.name == name for feature in node.features())
    return f"add `{name if is_leaf else f'{name}.*'}` to features.exclude"
