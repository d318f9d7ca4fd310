"""Random types, each of which can be written in both schema languages, draw a value and read one plainly."""

import json
import math
import re
from dataclasses import dataclass

from headrace.config import Limits, TopicConfig
from headrace.decode.format import Bodies
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonReader
from headrace.features.batch import Layout
from headrace.features.select import select_features

# By JSON Schema type: its Avro type, its Python types, its null, and values.
SCALARS = {
    "boolean": ("boolean", (bool,), 0, [True, False]),
    "integer": ("long", (int, float), 0, [0, -1, 5.0, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "number": ("double", (int, float), 0.0, [-0.0, 0.1, 3, 1e300, 5e-324, 2**70]),
    "string": ("string", (str,), b"", ["", "a", 'é☃😀"\\\n\0', "[{" * 40]),
}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|NaN|-?Infinity")
NOT_UTF8 = "\U0010fffe"
MISSING = object()
"""What stands under a null."""


class Unreadable(Exception):
    pass


def need(condition):
    if not condition:
        raise Unreadable


def unquoted(value):
    """A string that is exactly a number stands for it."""
    return json.loads(value, parse_float=finite) if type(value) is str and NUMBER.fullmatch(value) else value


def finite(text):
    """Something of no JSON type, for a number that is out of range."""
    return float(text) if math.isfinite(float(text)) else Unreadable


def utf8(text):
    """Bytes that are not UTF-8 have been parsed as NOT_UTF8. Half a surrogate pair is U+FFFD."""
    need(NOT_UTF8 not in text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def child(name, key):
    return f"{name}.{key}" if name else key


def stacked(items, blank):
    return {feature: [item[feature] for item in items] for feature in blank}


@dataclass
class Scalar:
    name: str

    def schema(self, avro):
        return SCALARS[self.name][0] if avro else {"type": self.name}

    def value(self, rng):
        return rng.choice(SCALARS[self.name][3])

    def read(self, value, name, suffix, avro):
        _, types, null, _ = SCALARS[self.name]
        if value is MISSING:
            return {name: null}
        value = unquoted(value) if int in types else value
        need(type(value) in types)
        if self.name == "integer":
            need(value == int(value) and -(2**63) <= value < 2**63)
            need(type(value) is int or abs(value) < 2**53)
        return {name: utf8(value) if self.name == "string" else type(null)(value)}


@dataclass
class Array:
    items: object

    def schema(self, avro):
        return {"type": "array", "items": self.items.schema(avro)}

    def value(self, rng):
        return [self.items.value(rng) for _ in range(rng.randrange(4))]

    def read(self, value, name, suffix, avro):
        need(value is MISSING or type(value) is list)
        blank, *items = (
            self.items.read(each, name, f"{suffix}-item", avro)
            for each in [MISSING, *([] if value is MISSING else value)]
        )
        return stacked(items, blank)


@dataclass
class Map:
    values: object

    def schema(self, avro):
        values = self.values.schema(avro)
        return (
            {"type": "map", "values": values} if avro else {"type": "object", "additionalProperties": values}
        )

    def value(self, rng):
        return {key: self.values.value(rng) for key in rng.sample(["b", "a", "", "é"], rng.randrange(4))}

    def read(self, value, name, suffix, avro):
        need(value is MISSING or type(value) is dict)
        blank, *items = (
            {f"{name}.key": utf8(key)} | self.values.read(each, f"{name}.value", "", avro)
            for key, each in [("", MISSING), *({} if value is MISSING else value).items()]
        )
        return stacked(items, blank)


@dataclass
class Record:
    name: str
    members: dict

    def schema(self, avro):
        if avro:
            fields = [{"name": key, "type": each.schema(avro)} for key, each in self.members.items()]
            return {"type": "record", "name": self.name, "fields": fields}
        required = [
            key for key, each in self.members.items() if not isinstance(each, Union) or not each.nullable
        ]
        properties = {key: each.schema(avro) for key, each in self.members.items()}
        return {"type": "object", "properties": properties, "required": required}

    def value(self, rng):
        pairs = [(key, each.value(rng)) for key, each in self.members.items()] + [
            ("extra", rng.choice([None, [1]]))
        ]
        rng.shuffle(pairs)
        return {key: value for key, value in pairs if value is not None or rng.random() < 0.5}

    def read(self, value, name, suffix, avro):
        need(value is MISSING or type(value) is dict)
        row = {}
        for key, member in self.members.items():
            row |= member.read(value if value is MISSING else value.get(key), child(name, key), "", avro)
        return row


@dataclass
class Union:
    """Of one type and null, or of scalars that no value shares."""

    branches: list
    nullable: bool

    def schema(self, avro):
        choices = [each.schema(avro) for each in self.branches] + [
            "null" if avro else {"type": "null"}
        ] * self.nullable
        return choices if avro else {"anyOf": choices}

    def value(self, rng):
        return None if self.nullable and rng.random() < 0.3 else rng.choice(self.branches).value(rng)

    def read(self, value, name, suffix, avro):
        need(value is not None or self.nullable)
        value = MISSING if value is None else value
        if len(self.branches) == 1:
            return {f"{name}{suffix}-present": value is not MISSING} | self.branches[0].read(
                value, name, suffix, avro
            )
        row, fitting = {}, [each for each in self.branches if type(value) in SCALARS[each.name][1]]
        fitting = fitting or [each for each in self.branches if type(value) is str and each.name != "boolean"]
        need(fitting or value is MISSING)
        for branch in self.branches:
            inside = f"{name}.{branch.schema(avro) if avro else branch.name}"
            row[f"{inside}-present"] = branch in fitting
            row |= branch.read(value if branch in fitting else MISSING, inside, "", avro)
        return row


def random_record(rng, depth=0):
    members = {key: random_type(rng, depth + 1) for key in rng.sample("abcdef", rng.randint(1, 4))}
    return Record(f"R{rng.getrandbits(48)}", members)


def random_type(rng, depth, in_union=False):
    match rng.randrange(8) if depth < 4 else None:
        case 0:
            return Array(random_type(rng, depth + 1))
        case 1:
            return Map(random_type(rng, depth + 1))
        case 2:
            return random_record(rng, depth)
        case 3 | 4 if not in_union:
            return Union([random_type(rng, depth, in_union=True)], nullable=True)
        case 5 if not in_union:
            names = rng.sample(["boolean", "string", rng.choice(["integer", "number"])], 2)
            return Union(list(map(Scalar, names)), nullable=rng.random() < 0.5)
    return Scalar(rng.choice(list(SCALARS)))


def random_text(rng, value):
    return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, None, 1])).encode()


def decoded(bodies, reader):
    """Headrace's reading, with no framing in between. Return the batch, and faults by index."""
    features = select_features(reader.features, TopicConfig(features={"doubles": "float64"}).features)
    decoder = reader.decoder(Layout(features), Limits(), False)
    batch, faults, count = decoder.decode(Bodies.join(bodies), [decoder.compile(reader.documents.source)])
    assert count == len(bodies)
    return batch, faults


def reader_of(kind, avro):
    return JsonReader(SchemaDocuments(avro, json.dumps(kind.schema(avro))))
