import random

import pytest

from tests.decode.example.generate import decoded, library_reading, random_declaration, random_example
from tests.decode.stored import stored_examples, through_tensorflow
from tests.decode.support import exactly

pytestmark = pytest.mark.kernels


def test_any_valid_encoding_reads_as_in_the_library():
    for rng in map(random.Random, range(200)):
        declaration = random_declaration(rng)
        bodies = [random_example(rng, declaration, rng.choice([0.03, 0.2])) for _ in range(10)]
        expected = [library_reading(body, declaration) for body in bodies]
        batch, faults = decoded(bodies, declaration)
        assert list(faults) == [index for index, row in enumerate(expected) if row is None]
        assert exactly(batch.rows()) == exactly(filter(None, expected))


def test_what_a_serializer_writes_is_stored_as_it_came():
    for rng in map(random.Random, range(1000, 1100)):
        declaration = random_declaration(rng)
        bodies = [random_example(rng, declaration, 0) for _ in range(5)]
        assert stored_examples(decoded(bodies, declaration)[0]) == bodies


def test_tensorflow_reads_the_same_values_however_they_were_encoded(tmp_path):
    """Its parser is stricter than the protobuf library, so an odd encoding must not be stored as it came."""
    for rng in map(random.Random, range(2000, 2020)):
        declaration = random_declaration(rng)
        batch, _ = decoded([random_example(rng, declaration, 0.05) for _ in range(60)], declaration)
        assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())
