"""A damaged Example reads as in the protobuf library, and so does the record that is stored for it."""

from contextlib import suppress

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from headrace.decode.example.format import ExampleReader
from headrace.decode.example.keys import keys_in_example, keys_in_yaml
from headrace.decode.example.message import example_class
from headrace.errors import Fault, SchemaError
from tests.decode.example.generate import decoded, library_reading, random_declaration, random_example
from tests.decode.stored import stored_examples
from tests.decode.support import exactly
from tests.fuzz.mutate import mutated

DECLARATION = b"id: int64\n'a b': bytes[*]\nscore: &s float32 or null\nagain: *s\n"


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
    with suppress(Fault, SchemaError):
        ExampleReader(keys_in_example(bodies[0]))
    with suppress(SchemaError):
        ExampleReader(keys_in_yaml(mutated(rng, DECLARATION).decode(errors="replace")))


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
