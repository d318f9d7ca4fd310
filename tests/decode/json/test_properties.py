import json
import random

import jsonschema
import pytest

from tests.decode.json.generate import decoded, random_record, random_text, reader_of
from tests.decode.stored import through_tensorflow
from tests.decode.support import exactly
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
        assert invalid <= faults.keys()
        rejected += len(invalid)
    assert rejected > 200


def test_tensorflow_reads_the_same_values(tmp_path):
    for rng in map(random.Random, range(2000, 2012)):
        kind = random_record(rng)
        batch, _ = decoded([random_text(rng, kind.value(rng)) for _ in range(8)], reader_of(kind, False))
        assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())
