import json
import math
import random
import struct
from decimal import Context, Decimal

import jsonschema
import msgspec
import pytest

from headrace.decode.json.documents import SchemaDocuments
from headrace.decode.json.format import JsonReader
from tests.decode.json.generate import decoded, random_record, random_text, reader_of
from tests.decode.stored import through_tensorflow
from tests.decode.support import exactly
from tests.fuzz.json_values import one_round
from tests.fuzz.mutate import mutated_json

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("avro", [False, True], ids=["json-schema", "avro-schema"])
def test_values_read_as_in_a_plain_reading(avro):
    for rng in map(random.Random, range(150)):
        kind = random_record(rng)
        bodies = [random_text(rng, kind.value(rng)) for _ in range(8)]
        batch, faults = decoded(bodies, reader_of(kind, avro))
        assert not faults
        assert exactly(batch.rows()) == exactly(kind.read(json.loads(body), "", "", avro) for body in bodies)


def test_what_a_validator_rejects_is_a_bad_message():
    rejected = 0
    for rng in map(random.Random, range(1000, 1060)):
        kind = random_record(rng)
        values = [mutated_json(rng, kind.value(rng)) for _ in range(10)]
        _, faults = decoded([json.dumps(value).encode() for value in values], reader_of(kind, False))
        validator = jsonschema.Draft202012Validator(kind.schema(False))
        invalid = {index for index, value in enumerate(values) if not validator.is_valid(value)}
        invalid -= {index for index, value in enumerate(values) if type(value) is list}  # Those are rows.
        assert invalid <= faults.keys()
        rejected += len(invalid)
    assert rejected > 200


def hard_numbers(rng):
    """Any float64, the midpoint to the next one, numbers just beside that, and random digits."""
    exact = Context(prec=1200)
    for _ in range(2000):
        (anywhere,) = struct.unpack("d", struct.pack("Q", rng.randrange(2046 << 52)))
        number = rng.choice(
            [anywhere, rng.gauss(50, 20), 2.0 ** rng.randint(-1074, 1023), float(rng.getrandbits(60))]
        )
        middle = exact.divide(exact.add(Decimal(number), Decimal(math.nextafter(number, math.inf))), 2)
        yield from (
            repr(number),
            f"{middle:e}",
            f"{exact.next_plus(middle):e}",
            f"{exact.next_minus(middle):e}",
        )
        yield f"{middle:.{rng.randint(15, 20)}e}"
        yield f"-{rng.getrandbits(rng.randint(1, 70))}E{rng.randint(-350, 280):+}"
        yield f"0.{'0' * rng.randrange(30)}{rng.getrandbits(rng.randint(1, 70))}"


def column_of(schema, texts):
    reader, values = JsonReader(SchemaDocuments(False, schema)), []
    for first in range(0, len(texts), 4000):
        batch, faults = decoded([text.encode() for text in texts[first : first + 4000]], reader)
        assert not faults
        values += batch["value"].to_list()
    return values


def test_floats_are_rounded_as_python_rounds_them():
    texts = list(hard_numbers(random.Random(0)))
    expected = [repr(json.loads(text)) for text in texts]
    assert list(map(repr, column_of('{"type": "number"}', texts))) == expected
    assert list(map(repr, column_of('{"type": "number"}', [f'"{text}"' for text in texts]))) == expected


def test_json_text_is_what_msgspec_wrote_in_the_first_release():
    rng = random.Random(1)
    texts = [
        *hard_numbers(rng),
        "-0",
        str(-(2**63)),
        '{"a": 1, "b": {"": [], "": 2}, "\\u0061": {"c": 3}, "a": [4]}',
    ]
    texts += [json.dumps("".join(map(chr, range(300))) + "\U0001f600"), '"\\/"']
    texts += [random_text(rng, random_record(rng).value(rng)).decode() for _ in range(200)]
    assert column_of("{}", texts) == [msgspec.json.encode(json.loads(text)) for text in texts]


def test_damaged_messages_read_as_with_pythons_parser():
    for seed in range(40):
        one_round(random.Random(seed))


def test_tensorflow_reads_the_same_values(tmp_path):
    for rng in map(random.Random, range(2000, 2012)):
        kind = random_record(rng)
        batch, _ = decoded([random_text(rng, kind.value(rng)) for _ in range(8)], reader_of(kind, False))
        assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())
