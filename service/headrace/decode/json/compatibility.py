"""Whether a reader can take the JSON messages of a writer's schema."""

from headrace.decode.extension import share_no_field
from headrace.decode.format import DroppedKeys
from headrace.decode.json.json_schema import UNTITLED
from headrace.decode.json.values import JSON_NAMES, json_type_of, non_null_branches
from headrace.decode.resolution import exclusion
from headrace.decode.types import Array, Map, Node, Primitive, Record, Type, is_nullable
from headrace.errors import IncompatibleSchema, OtherType
from headrace.features.batch import Layout
from headrace.features.feature import LogicalType
from headrace.features.naming import FieldPath


def compare_schemas(writer: Type, reader: Type, layout: Layout) -> DroppedKeys:
    """Raises IncompatibleSchema."""
    return _Resolver(layout).plan(writer, reader)


def _is_selected(node: Node, layout: Layout) -> bool:
    """Whether the layout has any feature at or under the node."""
    return any(feature.source in layout.slot_by_source for feature in node.features())


class _Resolver:
    """Checks a writer's schema against the reader's, and notes in a plan how they differ.

    A JSON message can be read without its writer's schema. But a writer whose every message would be bad has
    to follow `on_schema_error`, and not drain into the dead letters.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dropped: list[str] = []
        self._time_units: dict[str, LogicalType] = {}

    def plan(self, writer: Type, reader: Type) -> DroppedKeys:
        self._value(Node(writer), Node(reader))
        plan = DroppedKeys(self._dropped)
        plan.time_units = self._time_units
        return plan

    def _value(self, writer: Node, reader: Node) -> None:
        # Only the reader's paths matter. The writer's start again here, so its extra depth is no error.
        written = [branch.node for branch in non_null_branches(writer._replace(path=FieldPath()))]
        if not written or not _is_selected(reader, self._layout):
            return
        read = [branch.node for branch in non_null_branches(reader)]
        if not any(_can_read(one.type, other.type) for one in written for other in read):
            remedy = f"{exclusion(reader)}, or " if reader.path.dotted else ""
            raise IncompatibleSchema(
                f"{reader.path.name} is written as {_describe(written)} and read as {_describe(read)}; "
                f"{remedy}write to a new output.path with a `schema` that fits"
            )
        match written, read:
            case [one], [other] if one.is_expanded_record and other.is_expanded_record:
                self._record(one, other)
            case [one], [other] if one.type.kind == other.type.kind and isinstance(one.type, Array | Map):
                self._value(one.items(), other.items())
            case [Node(Primitive(time=LogicalType() as unit))], [other]:
                self._time_units[other.path.name] = unit

    def _record(self, writer: Node, reader: Node) -> None:
        written = {field.name: field for field in writer.fields}
        for field in reader.fields:
            child = reader.child(field)
            if field.name in written:
                self._value(writer.child(written.pop(field.name)), child)
            elif (
                field.json_default is None
                and not is_nullable(field.type)
                and _is_selected(child, self._layout)
            ):
                raise IncompatibleSchema(
                    f"{child.path.name} is required, and the writer lacks it; "
                    f"set `evolve: true`, or {exclusion(child)}"
                )
        self._dropped += [reader.path.field(name).name for name in written]


def _can_read(written: Type, read: Type) -> bool:
    json_types = json_type_of(written), json_type_of(read)
    return object in json_types or json_types[0] is json_types[1] or json_types == (int, float)


def _describe(nodes: list[Node]) -> str:
    return " or ".join(dict.fromkeys(JSON_NAMES[json_type_of(node.type)] for node in nodes))


def check_same_type(ours: Type, theirs: Type, by_name: bool) -> None:
    """Titles are free text, so they tell types apart only `by_name`, or where no field is shared either."""
    if not (isinstance(ours, Record) and isinstance(theirs, Record)):
        return
    names = {ours.short_name, theirs.short_name}
    if len(names - {UNTITLED}) > 1 and (by_name or share_no_field(ours, theirs)):
        raise OtherType(
            f"the message is a {theirs.full_name}, and the dataset holds {ours.full_name}; "
            "`other_types` says whether to skip such messages, or to keep them as dead letters"
        )
