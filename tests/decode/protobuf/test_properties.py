import random

import numpy as np
import pytest

from headrace.decode.protobuf.format import ProtobufReader
from headrace.features.evolve import extend, with_defaults
from tests.decode.evolving import upgraded
from tests.decode.protobuf.generate import RENAMED, changed, random_body, random_file, version_of
from tests.decode.protobuf.reference import Reference, decoded, decoded_by, reader_of, selected, source_of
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


def union_of(versions):
    """The reader that has met each of them, as a dataset would load it."""
    reader = reader_of(versions[0], evolves=True)
    for writer in map(source_of, [*versions, *versions]):
        extended = reader.extended(writer)
        assert extended.extended(writer) is extended.extended(extended.source) is extended
        assert (extended is reader) == (extended.features == reader.features)
        for old in reader.features:
            new = extended.features[old.name]
            assert (new.dtype, [each.name for each in new.levels]) == (
                old.dtype,
                [each.name for each in old.levels],
            )
            assert extended.features.masks_around(new) >= reader.features.masks_around(old)
        reader = ProtobufReader.from_text(extended.text, evolves=True)
        assert (reader.features, reader.text) == (extended.features, extended.text)
    return reader


def test_an_evolved_reader_gives_all_that_each_writers_own_class_does():
    for rng in map(random.Random, range(4000, 4060)):
        file = random_file(rng)
        versions = [version_of(rng, file) for _ in range(3)]
        reader = union_of(versions)
        names = {name.replace(RENAMED, ""): name for name in reader.features.names}
        for version in versions:
            bodies, reference = bodies_for(rng, version), Reference(version)
            batch, faults = decoded_by(reader, bodies, source_of(version), True)
            expected = list(map(reference.features, bodies))
            written = {names[name.replace(RENAMED, "")]: name for name in expected[0]}
            rows = [{name: row[read] for read, name in written.items()} for row in batch.rows()]
            assert not faults and exactly(map(reference.comparable, rows)) == exactly(expected)
            for mask in (each for each in batch.features if each.is_mask and each.name not in written):
                has_field = mask.name.removesuffix("-present") in written
                assert np.array_equal(batch.cells(mask.name), ~batch.nulls(mask) & has_field)


def test_older_shards_read_as_their_messages_would_now():
    for rng in map(random.Random, range(5000, 5080)):
        file = random_file(rng)
        first, second = version_of(rng, file), version_of(rng, file)
        old = reader_of(first, evolves=True)
        new, bodies = old.extended(source_of(second)), bodies_for(rng, first)
        had = selected(old)
        features = extend(had, with_defaults(selected(new), new.defaults(had.names), had), evolves=True)
        stored, now = (decoded_by(reader, bodies, source_of(first), True)[0] for reader in (old, new))
        assert exactly(upgraded(stored, [had, features]).rows()) == exactly(now.rows())
