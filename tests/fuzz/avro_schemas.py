"""A damaged schema is refused with a SchemaError, or compiles to a plan that stays within its bounds."""

import json
from contextlib import suppress

import headrace
from headrace.decode.avro.schema import fingerprint, parse_schema, render
from headrace.decode.format import SchemaSource
from headrace.errors import SchemaError
from tests.decode.avro.generate import PRIMITIVES, changed, encode, random_schema, random_value
from tests.decode.avro.reference import linked
from tests.fuzz.mutate import mutated, mutated_json

KEYS = "type name namespace aliases fields default symbols size items values logicalType precision scale"
WORDS = [*KEYS.split(), *PRIMITIVES, "record", "enum", "fixed", "array", "map", "decimal", "T1", "T2"]


def one_round(rng):
    writer = random_schema(rng)
    later = changed(rng, writer)
    bodies = [encode(writer, random_value(rng, linked(writer))) for _ in range(3)]
    for _ in range(10):
        original = rng.choice([writer, later])
        if rng.random() < 0.8:
            text = json.dumps(mutated_json(rng, original, WORDS))
        else:
            text = mutated(rng, json.dumps(original).encode()).decode(errors="replace")
        try:
            parsed = parse_schema(SchemaSource(text))
        except SchemaError:
            continue
        assert fingerprint(parse_schema(SchemaSource(render(parsed)))) == fingerprint(parsed)
        for written, read in [(text, None), (text, later), (writer, text)]:
            with suppress(SchemaError):
                result = headrace.decode_avro_init(written, reader_schema=read).decode(bodies)
                assert len(result.indexes) + len(result.errors) == len(bodies)
