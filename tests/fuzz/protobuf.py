"""A damaged Protobuf body reads as in the protobuf library, and a damaged descriptor is refused or usable."""

import base64
import re
from contextlib import suppress

from google.protobuf.message import DecodeError

from headrace.config import Limits, TopicConfig
from headrace.decode.format import Bodies, SchemaSource
from headrace.decode.framing.unframe import unframe
from headrace.decode.protobuf.format import ProtobufFormat
from headrace.errors import Fault, IncompatibleSchema, SchemaError
from headrace.features.batch import Layout
from headrace.features.select import select_features
from tests.decode.protobuf.generate import random_body, random_file, version_of
from tests.decode.protobuf.reference import NoOpinion, Reference, decoded, decoded_by
from tests.decode.stored import stored_examples
from tests.decode.support import exactly, messages, prefixed
from tests.fuzz.mutate import mutated

CONFIG = TopicConfig(format="protobuf")
EVOLVING = TopicConfig(format="protobuf", evolve=True)
WITH_OPT_IN = b"""syntax = "proto2"; import "confluent/type/decimal.proto";
    message M0 { optional confluent.type.Decimal a = 1; extensions 2 to 9, 15 to max; reserved 10, 12 to 14; }
    extend M0 { repeated confluent.type.Decimal b = 2; optional group G = 3 { optional M0 a = 1; } }"""
# The library refuses a tag or a length of more than five bytes, even if its value is small.
LONG_PADDED_VARINT = re.compile(rb"[\x80-\xff]{5}\x00")


def one_round(rng):
    recursive = rng.random() < 0.3
    file = random_file(rng, recursive)
    reference = Reference(file)
    good = [random_body(rng, reference.parse(b"").DESCRIPTOR) for _ in range(3)]
    compare_bodies([mutated(rng, rng.choice(good)) for _ in range(15)], file, reference, recursive)
    for _ in range(3):
        try_descriptor(rng, file, good)
    try_framing(rng, good[0])
    try_extending(
        rng, [base64.b64encode(mutated(rng, version_of(rng, file).SerializeToString()))], file, good
    )
    try_extending(rng, [mutated(rng, WITH_OPT_IN), WITH_OPT_IN], file, good)


def compare_bodies(bodies, file, reference, recursive):
    batch, faults = decoded(bodies, file, file)
    assert len(stored_examples(batch)) == len(bodies) - len(faults)
    rows = batch.rows()
    for index, body in enumerate(bodies):
        if index in faults:
            # The library drops the bits of a number past 64, and Headrace calls that damage.
            assert not reference.is_well_formed(body) or "more than 64 bits" in faults[index].detail
            continue
        row = next(rows)
        # A message inside itself is kept as bytes, unread.
        assert recursive or reference.is_well_formed(body) or LONG_PADDED_VARINT.search(body)
        with suppress(DecodeError, NoOpinion):
            expected = reference.features(body)
            assert exactly([reference.comparable(row)]) == exactly([expected])


def try_descriptor(rng, file, bodies):
    intact = file.SerializeToString()
    sources = [
        SchemaSource(base64.b64encode(each).decode(), message_indexes=(rng.choice([0, 0, 0, 1]),))
        for each in (intact, mutated(rng, intact))
    ]
    rng.shuffle(sources)
    format = ProtobufFormat(CONFIG)
    with suppress(SchemaError, Fault):
        reader = format.reader(format.infer(sources[0], None).text)
        reader.defaults(())
        decoder = reader.decoder(Layout(select_features(reader.features, CONFIG.features)), Limits(), True)
        batch, faults, _ = decoder.decode(Bodies.join(bodies), [decoder.compile(sources[1])])
        assert len(stored_examples(batch)) + len(faults) == len(bodies)


def try_extending(rng, texts, file, bodies):
    """Whatever two schemas make together loads again, needs neither of them again, and decodes."""
    texts = [*texts, base64.b64encode(version_of(rng, file).SerializeToString())]
    first, second = (SchemaSource(text.decode(errors="replace"), (), (0,)) for text in rng.sample(texts, 2))
    format = ProtobufFormat(EVOLVING)
    try:
        extended = format.infer(first, None).extended(second)
    except (SchemaError, Fault):
        return
    reader = format.reader(extended.text)
    assert reader.features == extended.features and reader.extended(second) is reader
    assert reader.defaults(()).keys() == set(reader.features.names)
    with suppress(IncompatibleSchema):
        batch, faults = decoded_by(reader, bodies, second, True)
        assert len(stored_examples(batch)) + len(faults) == len(bodies)


def try_framing(rng, body):
    prefix = prefixed(7, rng.choice([b"\0", b"\2\2", b"\4\2\0"]))
    values = [
        mutated(rng, prefix) + body,
        (body, [("__value_schema_id", mutated(rng, prefix))]),
        prefix + body,
    ]
    unframed = unframe(messages(*values), CONFIG)
    data, starts, ends = unframed.bodies.data, unframed.bodies.starts, unframed.bodies.ends
    assert all(starts <= ends) and data[starts[-1] : ends[-1]] == body and 2 not in unframed.faults
