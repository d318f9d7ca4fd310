"""Random schemas, values and schema changes."""

import copy
import io
import math
import struct

import fastavro

from tests.decode.avro.reference import NAMED, PROMOTIONS, linked

PRIMITIVES = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"]
TEXTS = ["", "a", "ñ/水", "x" * 130, "\0"]


def encode(schema, value):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, fastavro.parse_schema(schema, _ignore_default_error=True), value)
    return body.getvalue()


def record(name="R", /, **fields):
    """A field is its type, or a pair of its type and its default."""
    specs = [
        {"type": spec[0], "default": spec[1]} if type(spec) is tuple else {"type": spec}
        for spec in fields.values()
    ]
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n} | s for n, s in zip(fields, specs, strict=True)],
    }


def array(items):
    return {"type": "array", "items": items}


class Schemas:
    def __init__(self, rng, prefix="T", recursive=True):
        self.rng, self.prefix, self.recursive = rng, prefix, recursive
        self.count, self.finished = 0, []

    def name(self):
        self.count += 1
        return f"{self.prefix}{self.count}"

    def any(self, depth, enclosing=(), in_union=False):
        kinds = ["primitive"] * 4 + ["enum", "fixed", "decimal", "reused"]
        kinds += ["record", "record", "array", "array", "map", "recursive"] if depth else []
        kinds += ["union"] * 4 if depth and not in_union else []
        match self.rng.choice(kinds):
            case "enum":
                symbols = self.rng.sample(["A", "B", "CC", "D" * 40], self.rng.randint(1, 4))
                return self.finish({"type": "enum", "name": self.name(), "symbols": symbols})
            case "fixed":
                return self.finish({"type": "fixed", "name": self.name(), "size": self.rng.randint(0, 5)})
            case "decimal":
                return {
                    "type": "bytes",
                    "logicalType": "decimal",
                    "precision": 38,
                    "scale": self.rng.randint(0, 30),
                }
            case "reused" if self.finished:
                return self.rng.choice(self.finished)
            case "recursive" if enclosing and self.recursive:
                return array(self.rng.choice(enclosing))
            case "record":
                return self.record(depth - 1, enclosing)
            case "array":
                return array(self.any(depth - 1, enclosing))
            case "map":
                return {"type": "map", "values": self.any(depth - 1, enclosing)}
            case "union":
                return self.union(depth - 1, enclosing)
        return self.rng.choice(PRIMITIVES)

    def finish(self, schema):
        self.finished.append(schema["name"])
        return schema

    def record(self, depth, enclosing=(), least_fields=0):
        name = self.name()
        count = self.rng.randint(least_fields, 4)
        return self.finish(
            record(name, **{f"f{n}": self.any(depth, (*enclosing, name)) for n in range(count)})
        )

    def union(self, depth, enclosing):
        branches = {"null": "null"} if self.rng.random() < 0.4 else {}
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            known = len(self.finished)
            branch = self.any(depth, enclosing, in_union=True)
            label = branch if isinstance(branch, str) else branch.get("name", branch["type"])
            if branches.setdefault(label, branch) is not branch:
                del self.finished[known:]
        return list((branches | ({"null": "null"} if self.rng.random() < 0.6 else {})).values())


def random_schema(rng):
    schemas = Schemas(rng)
    return schemas.record(3, least_fields=2) if rng.random() < 0.85 else schemas.any(3)


def random_value(rng, schema, depth=0, as_json=False):
    """A value of a `linked` schema, for fastavro to write or as a default."""

    def inner(each):
        return random_value(rng, each, depth + 1, as_json)

    def raw(size):
        return rng.randbytes(size).decode("latin-1") if as_json else rng.randbytes(size)

    size = rng.choice([0, 1, 2, 3]) if depth < 6 else 0
    match schema["type"]:
        case "null":
            return None
        case "boolean":
            return rng.random() < 0.5
        case "int" | "long":
            top = 2 ** (31 if schema["type"] == "int" else 63)
            return rng.choice([0, -1, 64, top - 1, -top, rng.randrange(-top, top), rng.randrange(-999, 999)])
        case "float" | "double":
            single = struct.unpack("f", struct.pack("f", rng.gauss(0, 1e3)))[0]
            odd = [] if as_json else [math.nan, -math.inf, -0.0]
            return rng.choice([single, *odd, rng.random() if schema["type"] == "double" else 0.5])
        case "bytes":
            return raw(rng.choice([0, 1, 2, 7, 9, 13]))
        case "string":
            return rng.choice(TEXTS)
        case "fixed":
            return raw(schema["size"])
        case "enum":
            return rng.choice(schema["symbols"])
        case "array":
            return [inner(schema["items"]) for _ in range(size)]
        case "map":
            return {key: inner(schema["values"]) for key in rng.sample(TEXTS, size)}
        case "record":
            return {field["name"]: inner(field["type"]) for field in schema["fields"]}
    if as_json:
        return inner(schema["branches"][0])
    branch = rng.choice(schema["branches"])
    return branch.get("name", branch["type"]), inner(branch)


def changed(rng, schema):
    """A later version. It can nearly always read the earlier one."""
    while True:
        candidate = _Changer(rng).change(copy.deepcopy(schema))
        try:
            linked(candidate)
            return candidate
        except (fastavro.schema.UnknownType, fastavro.schema.SchemaParseException):
            continue  # It dropped or moved a definition that is still used.


class _Changer:
    def __init__(self, rng):
        self.rng, self.added = rng, 0

    def sometimes(self, chance=0.15):
        return self.rng.random() < chance

    def change(self, node, in_union=False):
        if isinstance(node, list):
            return self.union(node)
        if isinstance(node, str) and node in PROMOTIONS and self.sometimes(0.3):
            node = self.rng.choice(PROMOTIONS[node])
        elif isinstance(node, dict):
            self.compound(node)
        if not in_union and node != "null" and self.sometimes():
            return self.union(["null", node], change_branches=False)
        return node

    def compound(self, node):
        for key in node.keys() & {"items", "values"}:
            node[key] = self.change(node[key])
        if "scale" in node:
            node["scale"] = self.rng.randint(0, 30)
        if node["type"] == "enum":
            node["symbols"] = [
                *self.rng.sample(node["symbols"], len(node["symbols"]))[self.sometimes() :],
                "NEW",
            ]
            node |= {"default": "NEW"} if self.sometimes(0.7) else {}
        if node["type"] in NAMED and self.sometimes(0.1):
            node |= {"name": f"Renamed{node['name']}", "aliases": [node["name"]]}
        if node["type"] == "record":
            node["fields"] = [self.field(field) for field in node["fields"] if not self.sometimes()]
            node["fields"] += [self.new_field() for _ in range(self.rng.choice([0, 0, 1, 2]))]
            if self.sometimes(0.4):
                self.rng.shuffle(node["fields"])

    def union(self, branches, change_branches=True):
        branches = [self.change(branch, in_union=True) if change_branches else branch for branch in branches]
        branches += [self.rng.choice(PRIMITIVES)] if self.sometimes() else []
        labels = [each if isinstance(each, str) else each.get("name", each["type"]) for each in branches]
        branches = [each for index, each in enumerate(branches) if labels.index(labels[index]) == index]
        if self.sometimes(0.4):
            self.rng.shuffle(branches)
        return branches[:-1] if len(branches) > 2 and self.sometimes() else branches

    def field(self, field):
        field["type"] = self.change(field["type"])
        return (
            field | {"name": f"was_{field['name']}", "aliases": [field["name"]]}
            if self.sometimes()
            else field
        )

    def new_field(self):
        self.added += 1
        schema = Schemas(self.rng, f"New{self.added}_", recursive=False).any(2)
        default = random_value(self.rng, linked(schema), as_json=True)
        return {"name": f"new{self.added}", "type": schema, "default": default}
