import random

import pytest

from headrace.decode.example.message import example_class
from tests.decode.example.generate import (
    decoded,
    evolved_for,
    library_reading,
    random_declaration,
    random_example,
    random_feature_lists,
    reader_of,
    tensorflows_steps,
)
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


def test_feature_lists_in_any_valid_encoding_read_as_in_tensorflow(tmp_path):
    for seed in range(3000, 3080):
        rng = random.Random(seed)
        declaration, lists = random_declaration(rng), random_feature_lists(rng)
        bodies = [random_example(rng, declaration, rng.choice([0, 0.02, 0.1]), lists) for _ in range(6)]
        parts = [
            (library_reading(body, declaration), tensorflows_steps(body, lists, declaration))
            for body in bodies
        ]
        batch, faults = decoded(bodies, declaration, lists)
        assert list(faults) == [index for index, pair in enumerate(parts) if None in pair]
        assert exactly(batch.rows()) == exactly(pair[0] | pair[1] for pair in parts if None not in pair)
        if seed % 16 == 0:
            assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())


def test_feature_lists_that_are_not_read_change_nothing():
    for rng in map(random.Random, range(4000, 4050)):
        declaration, lists = random_declaration(rng), random_feature_lists(rng)
        bodies = [random_example(rng, declaration, 0, lists) for _ in range(4)]
        batch, _ = decoded(bodies, declaration)
        assert exactly(batch.rows()) == exactly(library_reading(body, declaration) for body in bodies)
        for stored in stored_examples(batch):
            assert not any(tensorflows_steps(stored, lists, ()).values())


def test_an_evolving_reader_keeps_every_value():
    for rng in map(random.Random, range(5000, 5100)):
        declaration, lists = random_declaration(rng), random_feature_lists(rng)
        lists = {name: dtype for name, dtype in lists.items() if name not in declaration}
        reader = reader_of({"never written": ("int64", "")}, evolves=True)
        for body in [random_example(rng, declaration, 0, lists) for _ in range(4)]:
            reader, batch, fault = evolved_for(reader, body)
            known = {key.name: (key.dtype, key.count) for key in reader.keys if not key.is_steps}
            expected = library_reading(body, known)
            assert bool(fault) == (expected is None)  # A list that had one value at first.
            for row in batch.rows():
                steps = tensorflows_steps(body, lists, ())
                assert exactly([row]) == exactly(
                    [expected | {name: steps[name] for name in row.keys() & steps}]
                )
                written = example_class().FromString(body).features.feature
                assert row.keys() >= {*written, *(name for name in steps if steps[name])}
