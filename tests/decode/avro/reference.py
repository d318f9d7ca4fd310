"""A slow, plain reading of Avro into features. It shares no code with Headrace."""

import copy
import io
import struct
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import fastavro
import numpy as np

NAMED = ("record", "enum", "fixed")
PROMOTIONS = {
    "int": ["long", "float", "double"],
    "long": ["float", "double"],
    "float": ["double"],
    "string": ["bytes"],
    "bytes": ["string"],
}
MOST_ITEMS = 10_000
ZEROS = {"boolean": False, "int": 0, "long": 0, "float": 0.0, "double": 0.0}


class Unreadable(Exception):
    pass


class TooLong(Exception):
    """More items than a plain reading can list. Only items of no width can be so many."""


class Chosen(NamedTuple):
    index: int
    value: object


class Fields(dict):
    encoding = b""


def linked(schema):
    """The schema with each type as a dict, and each name replaced by the type itself."""
    names, done = {}, {}
    parsed = fastavro.parse_schema(copy.deepcopy(schema), names, _ignore_default_error=True)

    def link(node):
        if isinstance(node, list):
            return {"type": "union", "branches": [link(branch) for branch in node]}
        if isinstance(node, str):
            return done.get(node) or {"type": node}
        node = dict(node)
        if node["type"] in NAMED:
            done[node["name"]] = node
        for key in node.keys() & {"items", "values"}:
            node[key] = link(node[key])
        if node["type"] == "record":
            node["fields"] = [field | {"type": link(field["type"])} for field in node["fields"]]
        return node

    return link(parsed)


def is_decimal(schema):
    return schema.get("logicalType") == "decimal"


def read_long(stream):
    bits = shift = 0
    while True:
        (byte,) = stream.read(1)
        bits, shift = bits | (byte & 127) << shift, shift + 7
        if byte < 128:
            return (bits >> 1) ^ -(bits & 1)


def read_blocks(stream, read_item):
    items = []
    while count := read_long(stream):
        if count < 0:
            read_long(stream)
        if abs(count) > MOST_ITEMS:
            raise TooLong
        items += [read_item() for _ in range(abs(count))]
    return items


def read(stream, schema):
    match schema["type"]:
        case "null":
            return None
        case "boolean":
            return stream.read(1) == b"\1"
        case "int" | "long":
            return read_long(stream)
        case "float":
            return struct.unpack("<f", stream.read(4))[0]
        case "double":
            return struct.unpack("<d", stream.read(8))[0]
        case "string" | "bytes":
            return stream.read(read_long(stream))
        case "fixed":
            return stream.read(schema["size"])
        case "enum":
            return schema["symbols"][read_long(stream)].encode()
        case "union":
            index = read_long(stream)
            return Chosen(index, read(stream, schema["branches"][index]))
        case "array":
            return read_blocks(stream, lambda: read(stream, schema["items"]))
        case "map":
            return read_blocks(
                stream, lambda: (read(stream, {"type": "bytes"}), read(stream, schema["values"]))
            )
    start = stream.tell()
    fields = Fields((field["name"], read(stream, field["type"])) for field in schema["fields"])
    fields.encoding = stream.getvalue()[start : stream.tell()]
    return fields


def short_name(schema):
    return schema["name"].split(".")[-1] if schema["type"] in NAMED else schema["type"]


def same_type(writer, reader):
    if writer["type"] != reader["type"] or writer.get("size") != reader.get("size"):
        return False
    return short_name(writer) in (short_name(reader), *reader.get("aliases", ()))


def resolve(value, writer, reader, enclosing=()):
    if writer["type"] == "union":
        return resolve(value.value, writer["branches"][value.index], reader, enclosing)
    choices = reader["branches"] if reader["type"] == "union" else [reader]
    choices = [each for each in choices if is_decimal(writer) or not is_decimal(each)]
    fitting = [each for each in choices if same_type(writer, each)]
    fitting += [each for each in choices if each["type"] in PROMOTIONS.get(writer["type"], ())]
    if not fitting:
        raise Unreadable
    if reader["type"] == "union":
        index = next(index for index, each in enumerate(reader["branches"]) if each is fitting[0])
        return Chosen(index, resolve(value, writer, fitting[0], enclosing))
    match reader["type"]:
        case _ if is_decimal(reader):
            return float(Fraction(int.from_bytes(value, signed=True), 10 ** writer.get("scale", 0)))
        case "float":
            return float(np.float32(float(value)))
        case "double":
            return float(value)
        case "enum" if value.decode() not in reader["symbols"]:
            if "default" not in reader:
                raise Unreadable
            return reader["default"].encode()
        case "array":
            return [resolve(item, writer["items"], reader["items"], enclosing) for item in value]
        case "map":
            return [
                (key, resolve(item, writer["values"], reader["values"], enclosing)) for key, item in value
            ]
        case "record" if reader["name"] not in enclosing:
            inside = (*enclosing, reader["name"])
            return {field["name"]: resolve_field(value, writer, field, inside) for field in reader["fields"]}
    return value


def resolve_field(record, writer, field, enclosing):
    written = {each["name"]: each["type"] for each in writer["fields"]}
    for name in (field["name"], *field.get("aliases", ())):
        if name in written:
            return resolve(record[name], written[name], field["type"], enclosing)
    if "default" not in field:
        raise Unreadable
    return resolve(from_json(field["default"], field["type"]), field["type"], field["type"], enclosing)


def from_json(value, schema):
    match schema["type"]:
        case "union":
            return Chosen(0, from_json(value, schema["branches"][0]))
        case "array":
            return [from_json(item, schema["items"]) for item in value]
        case "map":
            return [(key.encode(), from_json(item, schema["values"])) for key, item in value.items()]
        case "record":
            return {
                field["name"]: from_json(value[field["name"]], field["type"]) for field in schema["fields"]
            }
        case "string" | "enum":
            return value.encode()
        case "bytes" | "fixed":
            return value.encode("latin-1")
    return value


def flatten(value, schema, name="", suffix="", enclosing=()):
    """One row's features. A value of None stands for anything under a null."""
    own = name or "value"
    match schema["type"]:
        case "null":
            return {}
        case "union":
            return flatten_union(value, schema["branches"], name, suffix, enclosing)
        case "array" | "map":
            item = schema.get("items") or entry_record(schema)
            items = [
                each if "items" in schema else dict(zip(("key", "value"), each, strict=True))
                for each in value or ()
            ]
            blank, *rows = (flatten(each, item, own, f"{suffix}-item", enclosing) for each in [None, *items])
            return {key: [row[key] for row in rows] for key in blank}
        case "record" if schema["name"] is None or schema["name"] not in enclosing:
            row = {}
            for field in schema["fields"]:
                path = f"{name}.{field['name']}" if name else field["name"]
                inner = None if value is None else value[field["name"]]
                row |= flatten(inner, field["type"], path, "", (*enclosing, schema["name"]))
            return row
        case "record":
            return {own: b"" if value is None else value.encoding}
    zero = 0.0 if is_decimal(schema) else ZEROS.get(schema["type"], b"")
    return {own: zero if value is None else value}


def entry_record(schema):
    fields = [{"name": "key", "type": {"type": "string"}}, {"name": "value", "type": schema["values"]}]
    return {"type": "record", "name": None, "fields": fields}


def flatten_union(chosen, branches, name, suffix, enclosing):
    if len(branches) == 1:
        return flatten(chosen and chosen.value, branches[0], name, suffix, enclosing)
    shorts = [short_name(branch) for branch in branches if branch["type"] != "null"]
    row = {}
    for index, branch in enumerate(branches):
        if branch["type"] != "null":
            label = short_name(branch) if shorts.count(short_name(branch)) == 1 else branch["name"]
            path, tail = (name or "value", suffix) if len(shorts) == 1 else (f"{name or 'value'}.{label}", "")
            row[f"{path}{tail}-present"] = taken = chosen is not None and chosen.index == index
            row |= flatten(chosen.value if taken else None, branch, path, tail, enclosing)
    return row


def plain_features(body, writer, reader):
    """Both schemas are `linked`."""
    return flatten(resolve(read(io.BytesIO(body), writer), writer, reader), reader)


def without_logical_types(node):
    """fastavro then gives times and UUIDs as written."""
    if isinstance(node, list):
        return [without_logical_types(each) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key != "logicalType" or value == "decimal"}
    if is_decimal(kept) and kept["type"] == "bytes":
        kept["precision"] = 100  # It would round a random value that has more digits than declared.
    return {key: value if key == "default" else without_logical_types(value) for key, value in kept.items()}


def agrees_with_fastavro(ours, theirs, schema):
    """Whether `read`, then `resolve`, gave the value that fastavro did."""
    match schema["type"]:
        case "union":
            return agrees_with_fastavro(ours.value, theirs, schema["branches"][ours.index])
        case "array":
            pairs = zip(ours, theirs, strict=True)
            return all(agrees_with_fastavro(mine, other, schema["items"]) for mine, other in pairs)
        case "map":
            same_keys = [key.decode() for key, _ in ours] == list(theirs)
            return same_keys and all(
                agrees_with_fastavro(v, theirs[k.decode()], schema["values"]) for k, v in ours
            )
        case "record":
            fields = schema["fields"]
            return all(agrees_with_fastavro(ours[f["name"]], theirs[f["name"]], f["type"]) for f in fields)
    theirs = (
        float(theirs)
        if isinstance(theirs, Decimal)
        else theirs.encode()
        if isinstance(theirs, str)
        else theirs
    )
    return repr(ours) == repr(theirs)
