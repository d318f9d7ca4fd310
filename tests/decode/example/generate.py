"""Examples in any valid encoding, and what the protobuf library makes of them."""

import struct

from headrace.config import Limits
from headrace.decode.example.format import ExampleReader
from headrace.decode.example.keys import STEPS, Key, keys_from_text, keys_in_yaml, with_added
from headrace.decode.example.message import example_class
from headrace.decode.format import Bodies, UnknownFields
from headrace.features.batch import Layout
from headrace.features.feature import DType
from tests.decode.protobuf.generate import (
    DELIMITED,
    FIXED32,
    INTEGERS,
    REALS,
    TEXTS,
    VARINT,
    tagged,
    unknown_field,
    varint,
)

# By declared type: its list's name and field number, its null, and values.
LISTS = {
    "bytes": ("bytes_list", 1, b"", TEXTS),
    "float32": ("float_list", 2, 0.0, REALS),
    "int64": ("int64_list", 3, 0, INTEGERS),
}


def random_declaration(rng):
    names = rng.sample(["a", "b", "image/raw", "é", "k" * 140], rng.randint(1, 4))
    return {name: (rng.choice(list(LISTS)), rng.choice(["", " or null", "[*]"])) for name in names}


def random_feature_lists(rng):
    """Their names may be those of the context's keys."""
    return {name: rng.choice(list(LISTS)) for name in rng.sample(["a", "clicks", "é"], rng.randint(1, 2))}


def random_example(rng, declaration, oddness, feature_lists=None):
    """`oddness` is the chance, at each turn, of doing what no serializer would."""

    def odd():
        return rng.random() < oddness

    def message(number, parts, may_hold_unknown=True):
        extra = [unknown_field(rng)] if may_hold_unknown and odd() else []
        return tagged(number, DELIMITED, b"".join(parts + extra))

    def values(dtype, count):
        _, number, _, choices = LISTS[dtype]
        drawn = rng.choices(choices, k=count)
        if dtype == "bytes":
            return message(number, [tagged(1, DELIMITED, each) for each in drawn])
        items = [varint(each, 2 * odd()) if dtype == "int64" else struct.pack("<f", each) for each in drawn]
        if odd():
            return message(
                number, [tagged(1, VARINT if dtype == "int64" else FIXED32, item) for item in items]
            )
        return message(number, [tagged(1, DELIMITED, b"".join(items))] if items or odd() else [])

    def feature(dtype, shape):
        count = rng.choice([0, 1, 2, 30]) if shape == "[*]" or odd() else 1
        return [values(rng.choice(list(LISTS)), 1)] * odd() + [values(dtype, count)] * (not odd())

    def entry(name, dtype, shape):
        if shape == STEPS:
            value = [message(1, feature(dtype, "[*]")) for _ in range(rng.choice([0, 1, 3, 20]))]
        else:
            value = feature(dtype, shape)
        parts = [tagged(1, DELIMITED, name.encode())] + [message(2, value)] * (1 + odd())
        return message(1, parts[::-1] if odd() else parts, may_hold_unknown=False)

    keys = [
        (name, *kind) for name, kind in declaration.items() if kind[1] != " or null" or rng.random() < 0.7
    ]
    keys += [("extra", "int64", "")] * odd()
    entries = [entry(*key) for key in keys for _ in range(rng.choice([0, 2]) if odd() else 1)]
    rng.shuffle(entries)
    cut = rng.randint(0, len(entries))
    context = message(1, entries[:cut]) + message(1, entries[cut:]) if odd() else message(1, entries)
    if not feature_lists:
        return context
    lists = [
        entry(*pair, STEPS) for pair in feature_lists.items() for _ in range(rng.choice([0, 1, 1, 1 + odd()]))
    ]
    return b"".join(message(2, [each]) for each in lists) + context if odd() else context + message(2, lists)


def library_reading(body, declaration):
    """None if it does not hold what is declared."""
    features, row = example_class().FromString(body).features.feature, {}
    for name, (dtype, shape) in declaration.items():
        list_name, _, null, _ = LISTS[dtype]
        values = list(getattr(features[name], list_name).value)
        if features[name].WhichOneof("kind") not in (None, list_name):
            return None
        if shape != "[*]" and len(values) not in ((0, 1) if shape else (1,)):
            return None
        if shape == " or null":
            row[f"{name}-present"] = bool(values)
        row[name] = values if shape == "[*]" else [*values, null][0]
    return row


def tensorflows_steps(body, feature_lists, declaration):
    """By TensorFlow's own class. None if a step has another type."""
    import tensorflow as tf

    lists, row = tf.train.SequenceExample.FromString(body).feature_lists.feature_list, {}
    for name, dtype in feature_lists.items():
        list_name, steps = LISTS[dtype][0], lists[name].feature
        if any(step.WhichOneof("kind") not in (None, list_name) for step in steps):
            return None
        row[name + "-steps" * (name in declaration)] = [
            list(getattr(step, list_name).value) for step in steps
        ]
    return row


def reader_of(declaration, feature_lists=None, evolves=False):
    keys = keys_in_yaml("\n".join(f"{name}: {''.join(kind)}" for name, kind in declaration.items()))
    lists = [Key(name, DType(dtype), STEPS) for name, dtype in (feature_lists or {}).items()]
    return ExampleReader(with_added(keys, lists), evolves)


def decoded_by(reader, bodies):
    """Headrace's reading. Return the batch, and faults by index."""
    decoder = reader.decoder(Layout(reader.features), Limits(), True)
    batch, faults, count = decoder.decode(Bodies.join(bodies), [decoder.compile(None)])
    assert count == len(bodies)
    return batch, faults


def decoded(bodies, declaration, feature_lists=None):
    return decoded_by(reader_of(declaration, feature_lists), bodies)


def evolved_for(reader, body):
    """One extension must be enough. Return the reader, its batch, and any fault."""
    batch, faults = decoded_by(reader, [body])
    if isinstance(faults.get(0), UnknownFields):
        reader = ExampleReader(keys_from_text(reader.extended(faults[0].writer).text), evolves=True)
        assert reader.extended(faults[0].writer) is reader
        batch, faults = decoded_by(reader, [body])
        assert not isinstance(faults.get(0), UnknownFields)
    return reader, batch, faults.get(0)
