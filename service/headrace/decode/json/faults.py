"""Says in words why the kernel refused a message."""

from headrace.config import Limits
from headrace.decode.driver import too_large
from headrace.decode.json import leaves, scanner
from headrace.decode.json import program as ops
from headrace.decode.json.compiler import CompiledReader
from headrace.decode.json.values import JSON_NAMES, json_type_of, non_null_branches
from headrace.decode.types import Node, decimal_of
from headrace.errors import Fault, Reason
from headrace.features.batch import Layout

_FOUND = {
    scanner.NULL: "missing or null",
    scanner.BOOLEAN: "of type boolean",
    scanner.INTEGER: "of type integer",
    scanner.BIG_INTEGER: "of type integer",
    scanner.FLOAT: "of type number",
    scanner.STRING: "of type string",
    scanner.ARRAY: "of type array",
    scanner.OBJECT: "of type object",
}
_UNREADABLE = {
    scanner.NOT_UTF8: (Reason.MALFORMED, "{} has text that is not UTF-8"),
    scanner.OUT_OF_RANGE: (Reason.MALFORMED, "{} has a number beyond the range of a float64"),
    scanner.NOT_BASE64: (Reason.WRONG_TYPE, "{} is not base64"),
    scanner.NOT_A_DECIMAL: (Reason.WRONG_TYPE, "{} is not a decimal in base64 with its scale"),
    scanner.NOT_A_TIME: (Reason.WRONG_TYPE, "{} is not a time in ISO 8601"),
    scanner.EMPTY_DELETE: (
        Reason.WRONG_TYPE,
        "it is a delete whose `before` has no value, so it holds no row",
    ),
}
_EXPECTED = {
    ops.INT: "a 32-bit integer",
    ops.LONG: "a 64-bit integer",
    ops.DOUBLE: "a number",
    ops.ENUM: "one of its enum's symbols",
}


def explain(status: int, where: int, reader: CompiledReader, layout: Layout, limits: Limits) -> Fault:
    if status == leaves.TOO_LARGE:
        return too_large(limits)
    if status in (leaves.WRONG_KIND, leaves.NO_BRANCH):
        place, kind = divmod(where, scanner.KINDS)
        return _at_place(status, reader.place_nodes[place], kind)
    name, step = reader.step_nodes[where].path.name, reader.program.steps[where]
    if status >= leaves.UNREADABLE:
        return _unreadable(status - leaves.UNREADABLE, name)
    if status == leaves.TIME_OVERFLOW:
        feature = layout.features[layout.features.names[step[ops.SLOT]]]
        return Fault(Reason.OVER_LIMIT, f"{feature.name} is too far from 1970 for {feature.time_unit}")
    if status == leaves.NOT_A_TIME and step[ops.TEXT_ONLY] != ops.NONE:
        return Fault(Reason.WRONG_TYPE, f"{name} is not a time in RFC 3339")
    if status == leaves.NOT_A_TIME:
        return Fault(
            Reason.WRONG_TYPE, f"{name} is a string that is neither an integer nor a time in RFC 3339"
        )
    size = step[ops.LENGTH]
    of_bytes = "a string of bytes, U+0000 to U+00FF" if size == ops.NONE else f"a string of {size:,} bytes"
    return Fault(Reason.WRONG_TYPE, f"{name} is not {_EXPECTED.get(step[ops.OP], of_bytes)}")


def _unreadable(kind: int, name: str) -> Fault:
    reason, detail = _UNREADABLE[kind]
    return Fault(reason, detail.format(name))


def _at_place(status: int, node: Node, kind: int) -> Fault:
    name, branches = node.path.name, non_null_branches(node)
    if kind in _UNREADABLE:
        return _unreadable(kind, name)
    expected = " or ".join(branch.name for branch in branches)
    if status == leaves.NO_BRANCH:
        return Fault(Reason.WRONG_TYPE, f"{name} fits no branch of its union: {expected}")
    if len(branches) == 1:
        expected = JSON_NAMES.get(json_type_of(branches[0].node.type), "any value")
    detail = f"{name} is {_FOUND[kind]}, and the schema says {expected}"
    if kind == scanner.STRING and decimal_of(node.type):
        detail += ". If the messages are in Avro's JSON encoding, set `avro_encoding: true`"
    return Fault(Reason.WRONG_TYPE, detail)
