"""Damaged JSON reads as with Python's own parser, and a damaged schema is refused or usable."""

import json
import math
from contextlib import suppress

from headrace.decode.format import SchemaSource
from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonReader
from headrace.errors import SchemaError
from tests.decode.json.generate import Unreadable, decoded, need, random_record, random_text, reader_of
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


def one_round(rng):
    kind, avro = random_record(rng), rng.random() < 0.3
    values = [kind.value(rng) for _ in range(3)]
    good = [random_text(rng, value) for value in values]
    bodies = [mutated(rng, rng.choice(good)) for _ in range(10)]
    bodies += [json.dumps(mutated_json(rng, rng.choice(values))).encode() for _ in range(10)]
    expected = [plain_reading(body, kind, avro) for body in bodies]
    batch, faults = decoded(bodies, reader_of(kind, avro))
    assert sorted(faults) == [index for index, row in enumerate(expected) if row is None]
    assert exactly(batch.rows()) == exactly(filter(None, expected))
    for _ in range(3):
        schema = kind.schema(avro)
        if not avro:
            schema["properties"][rng.choice("abc")] = rng.choice(PIECES)
        try_schema(json.dumps(mutated_json(rng, schema, WORDS)), good + bodies[-5:])


def plain_reading(body, kind, avro):
    """None for a bad message. Python's parser alone would let NaN, 1e999 and lone surrogates by."""

    def finite(text):
        need(math.isfinite(float(text)))
        return float(text)

    def checked(pairs):
        json.dumps(pairs, ensure_ascii=False).encode()
        return dict(pairs)

    try:
        value = json.loads(
            body.decode(), parse_float=finite, parse_constant=finite, object_pairs_hook=checked
        )
        return kind.read(value, "", "", avro)
    except (ValueError, OverflowError, Unreadable):
        return None


def try_schema(text, bodies):
    with suppress(SchemaError):
        reader = JsonReader(
            SchemaDocuments.from_text(SchemaDocuments.from_source(SchemaSource(text)).to_text())
        )
        reader.defaults(())
        batch, faults = decoded(bodies, reader)
        assert len(stored_examples(batch)) + len(faults) == len(bodies)
