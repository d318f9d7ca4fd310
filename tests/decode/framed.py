"""Messages in every Avro framing, written by hand from each one's specification."""

import io
import json

import fastavro

from tests.decode.avro.generate import array, encode, record
from tests.decode.support import prefixed

SCHEMA = record("Trip", id="long", driver=["null", "string"], legs=array("float"))
ROWS = [{"id": 7, "driver": "ada", "legs": [1.5, 2.0]}, {"id": -1, "driver": None, "legs": []}]
FEATURES = [
    {"id": 7, "driver-present": True, "driver": b"ada", "legs": [1.5, 2.0]},
    {"id": -1, "driver-present": False, "driver": b"", "legs": []},
]
CODECS = ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"]
FORMS = {
    "confluent": {},
    "confluent-guid": {},
    "confluent-guid-header": {},
    "confluent-id-header": {},
    "apicurio-4": {"framing": "apicurio"},
    "apicurio-8": {"framing": "apicurio", "apicurio": {"id_bytes": 8}},
    "apicurio-header": {"framing": "apicurio", "apicurio": {"id_in": "header"}},
    "single-object": {"framing": "single-object"},
    "none": {"framing": "none"},
    **{f"container-{codec}": {"framing": "container"} for codec in CODECS},
}


def container(schema, rows, codec="null", **options):
    file = io.BytesIO()
    fastavro.writer(file, schema, rows, codec, sync_marker=b"0123456789abcdef", **options)
    return file.getvalue()


def single_object(schema, row):
    canonical = fastavro.schema.to_parsing_canonical_form(schema)
    return (
        b"\xc3\x01"
        + bytes.fromhex(fastavro.schema.fingerprint(canonical, "CRC-64-AVRO"))
        + encode(schema, row)
    )


class Framer:
    def __init__(self, registry):
        self.id = registry.register("events-value", json.dumps(SCHEMA))
        self.guid = registry.guid(self.id).bytes

    def frame(self, form, row):
        """(value, headers)"""
        body = encode(SCHEMA, row)
        if form.startswith("container-"):
            return container(SCHEMA, [row], form.removeprefix("container-")), None
        return {
            "confluent": (prefixed(self.id, body), None),
            "confluent-guid": (b"\1" + self.guid + body, None),
            "confluent-guid-header": (body, [("__value_schema_id", b"\1" + self.guid)]),
            "confluent-id-header": (body, [("__value_schema_id", prefixed(self.id, b""))]),
            "apicurio-4": (prefixed(self.id, body), None),
            "apicurio-8": (b"\0" + self.id.to_bytes(8) + body, None),
            "apicurio-header": (body, [("apicurio.value.contentId", self.id.to_bytes(8))]),
            "single-object": (single_object(SCHEMA, row), None),
            "none": (body, None),
        }[form]
