import random

import pytest

from tests.decode.protobuf.generate import changed, random_body, random_file
from tests.decode.protobuf.reference import Reference, decoded
from tests.decode.stored import through_tensorflow
from tests.decode.support import exactly

pytestmark = pytest.mark.kernels


def bodies_for(rng, file):
    """Odd encodings, and the library's own encoding of each."""
    parse = Reference(file).parse
    odd = [random_body(rng, parse(b"").DESCRIPTOR) for _ in range(4)]
    return odd + [parse(body).SerializeToString(deterministic=True) for body in odd[:2]]


def agree(batch, faults, bodies, reference):
    expected = [{name: row[name] for name in batch.features.names} for row in map(reference.features, bodies)]
    assert not faults
    assert exactly(map(reference.comparable, batch.rows())) == exactly(expected)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_any_valid_encoding_reads_as_in_the_library(first_seed):
    for rng in map(random.Random, range(first_seed, first_seed + 50)):
        file = random_file(rng)
        bodies, reference = bodies_for(rng, file), Reference(file)
        batch, faults = decoded(bodies, file, file)
        assert batch.features.names == list(reference.features(b""))
        agree(batch, faults, bodies, reference)


@pytest.mark.parametrize("first_seed", range(1000, 1100, 50))
def test_another_version_reads_as_in_the_library(first_seed):
    for rng in map(random.Random, range(first_seed, first_seed + 50)):
        writer = random_file(rng)
        reader = changed(rng, writer)
        bodies = bodies_for(rng, writer)
        agree(*decoded(bodies, reader, writer), bodies, Reference(reader))


def test_leaving_features_out_changes_no_other():
    for rng in map(random.Random, range(2000, 2080)):
        file = random_file(rng)
        bodies, reference = bodies_for(rng, file), Reference(file)
        chosen = rng.choices(list(reference.features(b"")), k=2)
        batch, faults = decoded(bodies, file, file, include=chosen)
        assert set(chosen) <= set(batch.features.names)
        agree(batch, faults, bodies, reference)


def test_tensorflow_reads_the_same_values(tmp_path):
    for rng in map(random.Random, range(3000, 3012)):
        file = random_file(rng)
        batch, _ = decoded(bodies_for(rng, file), file, file)
        assert exactly(through_tensorflow(batch, tmp_path)) == exactly(batch.rows())
