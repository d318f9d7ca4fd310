"""Compares a writer's schema with the reader's.

A JSON message can be read without its writer's schema. But a writer whose every message would be bad has to
follow `on_schema_error`, and not drain into the dead letters.
"""

from collections.abc import Iterator

from headrace.decode.json.columns import is_chosen
from headrace.decode.json.shapes import JSON_NAMES, Array, Map, Record, Shape, Single, Union, holds
from headrace.errors import IncompatibleSchema
from headrace.features.layout import Layout
from headrace.features.places import Place

_REMEDY = "Exclude the feature, or set `schema` to one that reads both"


def dropped_fields(writer: Shape, reader: Shape, place: Place, layout: Layout) -> Iterator[str]:
    """The writer's fields that the reader lacks. Raises IncompatibleSchema."""
    written, read = _branches(writer), _branches(reader)
    if not written or not is_chosen(reader, place, layout):
        return
    if not any(one.json_type is object or holds(other, one.json_type) for one in written for other in read):
        raise IncompatibleSchema(
            f"{place.name} is written as {_describe(written)} and read as {_describe(read)}. {_REMEDY}"
        )
    match written, read:
        case [Array(written_items)], [Array(items)]:
            yield from dropped_fields(written_items, items, place.items(), layout)
        case [Map(written_values)], [Map(values)]:
            yield from dropped_fields(written_values, values, place.items().field("value"), layout)
        case [Record() as written_record], [Record() as record]:
            yield from _record(
                written_record, record, place.present() if isinstance(reader, Union) else place, layout
            )


def _record(writer: Record, reader: Record, place: Place, layout: Layout) -> Iterator[str]:
    written = {member.key: member.shape for member in writer.members}
    for member in reader.members:
        inside = place.field(member.key)
        if member.key in written:
            yield from dropped_fields(written.pop(member.key), member.shape, inside, layout)
        elif member.required and is_chosen(member.shape, inside, layout):
            raise IncompatibleSchema(f"{inside.name} is required, and the writer lacks it. {_REMEDY}")
    yield from (place.field(key).name for key in written)


def _branches(shape: Shape) -> list[Single]:
    return [branch for _, branch in shape.branches] if isinstance(shape, Union) else [shape]


def _describe(shapes: list[Single]) -> str:
    return " or ".join(dict.fromkeys(JSON_NAMES[shape.json_type] for shape in shapes))
