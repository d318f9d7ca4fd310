"""Which part of a reader schema reads which part of a writer's, by the Avro specification."""

from headrace.decode.avro.features import Branch
from headrace.decode.avro.schema import Field, Fixed, Named, Record, Type, decimal_of

_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_SAME, _RENAMED, _PROMOTED = range(3)


def best_branch(written: Type, choices: list[Branch]) -> Branch | None:
    """The same type before a renamed one, and that before a promotion. Otherwise the first."""
    ranked = [(rank, choice) for choice in choices if (rank := _rank(written, choice.schema)) is not None]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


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


def pair_fields(written: Record, read: Record) -> dict[str, Field]:
    """The reader's field for each writer's field that has one. A name comes before an alias."""
    unclaimed = {field.name for field in written.fields}
    pairs = {field.name: field for field in read.fields if field.name in unclaimed}
    unclaimed -= pairs.keys()
    for field in read.fields:
        alias = next((alias for alias in field.aliases if alias in unclaimed), None)
        if alias is not None and pairs.get(field.name) is not field:
            pairs[alias] = field
            unclaimed.remove(alias)
    return pairs
