"""Under every framing, each damaged message gives rows or a fault, and its good neighbours are unharmed."""

import functools
import tempfile
from pathlib import Path

from headrace.demo.registry import EmbeddedRegistry
from headrace.shards.tfrecord.encoder import ExampleEncoder
from tests.decode.framed import FORMS, ROWS, SCHEMA, Framer
from tests.decode.support import decoder_for, messages, save
from tests.fuzz.mutate import mutated


@functools.cache
def decoders():
    folder, registry = tempfile.TemporaryDirectory(), EmbeddedRegistry()
    schema = save(Path(folder.name), SCHEMA)
    made = {form: decoder_for(None, registry, schema=schema, **config) for form, config in FORMS.items()}
    return Framer(registry), made, folder


def damaged(rng, value, headers):
    if headers and rng.random() < 0.5:
        return value, [(name, mutated(rng, content)) for name, content in headers]
    return mutated(rng, value), headers


def one_round(rng):
    framer, made, _ = decoders()
    form = rng.choice(sorted(FORMS))
    good = framer.frame(form, ROWS[0])
    sent = messages(*(each for _ in range(6) for each in (damaged(rng, *good), good)))
    decoded = made[form].decode(sent)

    rows = dict(zip(decoded.row_messages.tolist(), decoded.batch.rows(), strict=True))
    assert not rows.keys() & decoded.faults.keys()
    assert all(rows[index]["id"] == ROWS[0]["id"] for index in range(1, len(sent), 2))
    assert len(ExampleEncoder(decoded.batch.layout).encode(decoded.batch).bounds) == len(decoded.batch) + 1
