"""A damaged Example reads as in the protobuf library, and so does the record that is stored for it."""

from contextlib import suppress

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from headrace.config import TopicConfig
from headrace.decode.example.format import ExampleFormat, ExampleReader
from headrace.decode.example.keys import keys_in_yaml
from headrace.decode.example.message import example_class
from headrace.errors import Fault, SchemaError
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
from tests.decode.stored import stored_examples
from tests.decode.support import exactly
from tests.fuzz.mutate import mutated

EVOLVING = ExampleFormat(TopicConfig(format="example", evolve=True))
DECLARATION = b"id: int64\n'a b': bytes[*]\nscore: &s float32 or null\nagain: *s\nid: bytes[*, *]\n"


def one_round(rng):
    declaration = random_declaration(rng)
    good = [random_example(rng, declaration, rng.choice([0, 0.1])) for _ in range(3)]
    bodies = [mutated(rng, rng.choice(good)) for _ in range(30)]
    batch, faults = decoded(bodies, declaration)
    results = zip(batch.rows(), stored_examples(batch), strict=True)
    for index, body in enumerate(bodies):
        row, stored = (None, None) if index in faults else next(results)
        assert row is None or exactly([library_reading(stored, declaration)]) == exactly([row])
        if library_has_an_opinion(body, faults.get(index)):
            expected = library_reading(body, declaration)
            assert exactly([row or {}]) == exactly([expected or {}])
    compare_sequences(rng, declaration)
    with suppress(SchemaError):
        ExampleReader(keys_in_yaml(mutated(rng, DECLARATION).decode(errors="replace")))


def compare_sequences(rng, declaration):
    lists = random_feature_lists(rng)
    good = random_example(rng, declaration, rng.choice([0, 0.1]), lists)
    bodies = [mutated(rng, good) for _ in range(10)]
    batch, faults = decoded(bodies, declaration, lists)
    rows = batch.rows()
    assert len(stored_examples(batch)) + len(faults) == len(bodies)
    for body in (body for index, body in enumerate(bodies) if index not in faults):
        row = next(rows)
        if tensorflow_has_an_opinion(body):
            expected = tensorflows_steps(body, lists, declaration)
            assert exactly([{name: row[name] for name in expected}]) == exactly([expected])
    for body in bodies[:3]:
        evolved_for(reader_of(declaration, evolves=True), body)
        with suppress(Fault, SchemaError):
            EVOLVING.infer(None, body)


def tensorflow_has_an_opinion(body):
    import tensorflow as tf

    try:
        lists = tf.train.SequenceExample.FromString(body).feature_lists
    except DecodeError:
        return False
    return not any(field.field_number == 1 for field in UnknownFieldSet(lists))


def library_has_an_opinion(body, fault):
    """It refuses damage in keys that Headrace never reads, and drops the bits of a number past 64.

    It also sets aside a whole map entry that has an unknown field, where TensorFlow's C++ keeps the entry.
    """
    try:
        features = example_class().FromString(body).features
    except DecodeError:
        return False
    has_odd_entry = any(field.field_number == 1 for field in UnknownFieldSet(features))
    return not has_odd_entry and not (fault and "more than 64 bits" in fault.detail)
