"""Damaged JSON reads as with Python's own parser, and a damaged schema is refused or usable."""

import codecs
import json
import re
from contextlib import suppress

from headrace.decode.format import SchemaSource
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonReader
from headrace.errors import SchemaError
from tests.decode.json.generate import (
    NOT_UTF8,
    Unreadable,
    decoded,
    finite,
    need,
    random_record,
    random_text,
    reader_of,
)
from tests.decode.stored import stored_examples
from tests.decode.support import exactly
from tests.fuzz.mutate import mutated, mutated_json

KEYWORDS = (
    "type properties required items prefixItems additionalProperties allOf anyOf oneOf enum const title"
)
TYPES = "null boolean integer number string array object bytes float int"
WORDS = f"{KEYWORDS} {TYPES} $ref $id $defs $anchor nullable default # #/properties/a http://[ a-item".split()
PIECES = [
    *({"$ref": target} for target in ("#", "#/properties/a", "#/properties/b/items", "#/required")),
    {"anyOf": [{"type": "integer"}, {"type": "number"}, {"properties": {"a": True}}, {"items": {}}]},
    {"oneOf": [{"properties": {"b": {"const": 0}}}, {"additionalProperties": {"$ref": "#"}}]},
]
PARSER, SPACE = json.JSONDecoder(parse_float=finite), " \t\r\n"


def one_round(rng):
    kind, avro = random_record(rng), rng.random() < 0.3
    values = [kind.value(rng) for _ in range(3)]
    good = [random_text(rng, value) for value in values]
    bodies = [mutated(rng, rng.choice(good)) for _ in range(10)]
    bodies += [json.dumps(mutated_json(rng, rng.choice(values))).encode() for _ in range(10)]
    bodies += [
        b"\n".join(rng.choices(good + bodies, k=2)),
        b"[%b]" % b",".join(rng.choices(good + bodies, k=2)),
    ]
    expected = [plain_reading(body, kind, avro) for body in bodies]
    batch, faults = decoded(bodies, reader_of(kind, avro))
    assert sorted(faults) == [index for index, rows in enumerate(expected) if rows is None]
    assert exactly(batch.rows()) == exactly(row for rows in expected for row in rows or ())
    for _ in range(3):
        schema = kind.schema(avro)
        if not avro:
            schema["properties"][rng.choice("abc")] = rng.choice(PIECES)
        try_schema(json.dumps(mutated_json(rng, schema, WORDS)), good + bodies[-5:])


def plain_reading(body, kind, avro):
    """Its rows, or None for a bad message."""
    text = body.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
    try:
        lines = list(values_in(re.sub("[\udc80-\udcff]", NOT_UTF8, text)))
        rows = [row for line in lines for row in (line if type(line) is list else [line])]
        return [kind.read(row, "", "", avro) for row in rows]
    except (ValueError, OverflowError, Unreadable):
        return None


def values_in(text):
    """Each further object or array starts on a later line."""
    while True:
        value, end = PARSER.raw_decode(text := text.lstrip(SPACE))
        yield value
        if not (text := text[end:]).strip(SPACE):
            return
        need(re.match(r"[ \t\r]*\n[ \t\r\n]*[\[{]", text))


def try_schema(text, bodies):
    with suppress(SchemaError):
        reader = JsonReader(
            SchemaDocuments.from_text(SchemaDocuments.from_source(SchemaSource(text)).to_text())
        )
        reader.defaults(())
        batch, faults = decoded(bodies, reader)
        assert len(stored_examples(batch)) == len(batch)
        assert len(batch) + len(faults) >= sum(body.startswith(b"{") for body in bodies)
