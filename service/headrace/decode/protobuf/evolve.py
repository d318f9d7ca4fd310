"""Extends a reader's message type with a writer's, and gives the result the form in which it is stored.

Each path is extended by itself, since writers need not use one type at all the paths where the reader does.
"""

from dataclasses import fields, replace
from typing import Any

from headrace.decode.protobuf.compatibility import ENCODINGS, mismatch
from headrace.decode.protobuf.nodes import FieldNode, MessageNode
from headrace.decode.protobuf.types import EnumType, Field, MessageType
from headrace.features.evolve import default_to_json


def merged(message: MessageNode, writer: MessageType) -> MessageType:
    """The reader's very type, if the writer adds nothing to it."""
    reader = message.type
    # A map's entry and a wrapper have no room for another field or mask.
    is_fixed = reader.is_map_entry or message.is_wrapped
    changes = _added_fields(message, writer) if not is_fixed else {}
    for node in message.children():
        read, written = node.field, writer.fields.get(node.field.number)
        if written and mismatch(node, written, lossless=True):
            continue
        if node.inner and written and written.message:
            if (inner := merged(node.inner, written.message)) is not node.inner.type:
                changes[read.number] = replace(read, message=inner)
        elif not (is_fixed or read.has_presence or read.is_repeated) and (
            written.has_presence if written else _is_dropped(read, writer)
        ):
            changes[read.number] = replace(read, has_presence=True)
    return replace(reader, fields=reader.fields | changes) if changes else reader


def _added_fields(message: MessageNode, writer: MessageType) -> dict[int, Field]:
    """One whose name is taken is left out, for the compiler to refuse."""
    known = {each.number: each.name for each in message.type.fields.values() if message.takes(each)}
    names, highest = set(known.values()), message.type.highest_number
    return {
        number: replace(written, added_after=highest)
        for number, written in writer.fields.items()
        if number not in known and written.name not in names and message.takes(written)
    }


def _is_dropped(field: Field, writer: MessageType) -> bool:
    """Whether a writer that lacks the field has dropped it, or else is from before it was added.

    The two can have the same schema. A null is the smaller mistake, so only a field that was seen to be added
    is taken to be newer than the writer, and then only if the writer shows no sign of having known it.
    """
    return (
        field.added_after is None
        or any(field.number in numbers for numbers in writer.reserved)
        or writer.highest_number > max(field.number, field.added_after)
    )


def to_json(root: MessageNode) -> dict[str, Any]:
    """A tree of all the paths. Enums are listed apart, because many paths may share a large one."""
    enums: dict[EnumType, int] = {}

    def message(node: MessageNode) -> dict[str, Any]:
        return _changed_attributes(replace(node.type, reserved=())) | {
            "fields": list(map(field, node.children()))
        }

    def field(node: FieldNode) -> dict[str, Any]:
        stored = _changed_attributes(replace(node.field, enum=None, message=None))
        if node.field.default is not None:
            stored["default"] = default_to_json(node.field.default)
        if node.field.enum:
            stored["enum"] = enums.setdefault(node.field.enum, len(enums))
        if node.inner:
            stored["message"] = message(node.inner)
        return stored

    tree = message(root)
    listed = [{"symbols": list(each.symbols.items()), "is_closed": each.is_closed} for each in enums]
    return {"message": tree, "enums": listed, "with_opt_in": root.with_opt_in}


def from_json(stored: dict[str, Any]) -> MessageNode:
    enums = [EnumType(dict(each["symbols"]), each["is_closed"]) for each in stored["enums"]]

    def message(attributes: dict[str, Any]) -> MessageType:
        by_number = {each["number"]: field(each) for each in attributes["fields"]}
        return replace(MessageType(**attributes), fields=by_number)

    def field(attributes: dict[str, Any]) -> Field:
        default = attributes.get("default")
        if isinstance(default, str):
            is_real = ENCODINGS[attributes["type"]].family is float
            default = float(default) if is_real else default.encode("latin-1")
        enum = enums[attributes["enum"]] if "enum" in attributes else None
        inner = message(attributes["message"]) if "message" in attributes else None
        return replace(Field(**attributes), default=default, enum=enum, message=inner)

    return MessageNode(message(stored["message"]), stored["with_opt_in"])


def _changed_attributes(value: Field | MessageType) -> dict[str, Any]:
    pairs = ((each, getattr(value, each.name)) for each in fields(value))
    return {each.name: attribute for each, attribute in pairs if attribute != each.default}
