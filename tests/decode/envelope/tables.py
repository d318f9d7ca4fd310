"""Tables whose changes are written as Connect's Avro and JSON converters write them."""

import base64
import json
from decimal import Decimal

from tests.decode.avro.generate import encode
from tests.decode.support import prefixed

INT, BIGINT, TEXT = {"type": "int32"}, {"type": "int64"}, {"type": "string"}
NUMERIC = {
    "type": "struct",
    "name": "io.debezium.data.VariableScaleDecimal",
    "fields": [{"field": "scale", "type": "int32"}, {"field": "value", "type": "bytes"}],
}
TIMESTAMP_3 = {"type": "int64", "name": "io.debezium.time.Timestamp"}
TIMESTAMP_6 = {"type": "int64", "name": "io.debezium.time.MicroTimestamp"}
TIMESTAMPTZ = {"type": "string", "name": "io.debezium.time.ZonedTimestamp"}


def nullable(column):
    return column | {"optional": True}


def decimal(scale):
    return {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": str(scale)},
    }


def unscaled(text):
    return int(text.replace(".", "")).to_bytes(9, signed=True)


def numeric(text):
    return {"scale": -Decimal(text).as_tuple().exponent, "value": unscaled(text)}


def struct(name, /, **columns):
    fields = [{"optional": False} | column | {"field": field} for field, column in columns.items()]
    return {"type": "struct", "name": name, "optional": False, "fields": fields}


def event_schema(columns, source=("db",)):
    row = nullable(struct("shop.orders.Value", **columns))
    origin = struct("io.debezium.Source", **dict.fromkeys(source, TEXT))
    return struct("shop.orders.Envelope", before=row, after=row, source=origin, op=TEXT)


def event(op, row, source=("db",), before=None):
    rows = {"before": row, "after": None} if op == "d" else {"before": before, "after": row}
    return rows | {"source": dict.fromkeys(source, "x"), "op": op}


def as_avro(schema, defined=None):
    defined, kind, name = set() if defined is None else defined, schema["type"], schema.get("name")
    if kind == "struct" and name in defined:
        avro = name
    elif kind == "struct":
        defined.add(name)
        avro = {
            "type": "record",
            "name": name,
            "fields": [_field(each, defined) for each in schema["fields"]],
        }
    elif kind == "array":
        avro = {"type": "array", "items": as_avro(schema["items"], defined)}
    else:
        avro = {"type": {"int32": "int", "int64": "long"}.get(kind, kind), "connect.name": name}
        if "parameters" in schema:
            avro |= {"logicalType": "decimal", "precision": 64, "scale": int(schema["parameters"]["scale"])}
    if not schema.get("optional"):
        return avro
    return [avro, "null"] if "default" in schema else ["null", avro]


def _field(schema, defined):
    default = {"default": schema.get("default")} if "default" in schema or schema.get("optional") else {}
    return {"name": schema["field"], "type": as_avro(schema, defined)} | default


def to_json(value):
    return json.dumps(value, default=lambda content: base64.b64encode(content).decode()).encode()


class AvroConverter:
    def __init__(self, registry):
        self.registry, self.settings = registry, {"format": "avro"}

    def write(self, schema, value, subject="unread"):
        avro = as_avro(json.loads(json.dumps(schema, default=lambda content: content.decode("latin-1"))))
        return prefixed(self.registry.register(subject, json.dumps(avro)), encode(avro, value))


class JsonConverter:
    def __init__(self, registry):
        self.registry, self.settings = registry, {"format": "json", "framing": "none"}

    def write(self, schema, value, subject=None):
        return to_json({"schema": schema, "payload": value})


CONVERTERS = {"avro": AvroConverter, "json": JsonConverter}
