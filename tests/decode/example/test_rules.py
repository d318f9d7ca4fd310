"""Each rule with exact values, on Examples that TensorFlow wrote."""

import pytest

from headrace.config import TopicConfig
from headrace.decode.example.message import example_class
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError
from tests.decode.stored import example, stored_examples, through_tensorflow
from tests.decode.support import decode, decoder_for, messages

pytestmark = pytest.mark.kernels

DECLARED = "id: int64\nscore: float32 or null\nimage/tags: bytes[*]\n"
FULL = {"id": [2**53 + 1], "score": [0.5], "image/tags": [b"a", b"\xff"]}
ROW = {"id": 2**53 + 1, "score-present": True, "score": 0.5, "image/tags": [b"a", b"\xff"]}


@pytest.fixture
def declared(tmp_path):
    def config(text=DECLARED, **settings):
        (tmp_path / "keys.yaml").write_text(text, newline="")
        return {"format": "example", "schema": tmp_path / "keys.yaml", **settings}

    return config


def test_declared_features(declared, tmp_path):
    bodies = [example(FULL), example({"id": [-1]})]
    batch = decode(messages(*bodies), **declared()).batch
    rows = [ROW, {"id": -1, "score-present": False, "score": 0.0, "image/tags": []}]
    assert list(batch.rows()) == through_tensorflow(batch, tmp_path) == rows


def test_the_first_good_message_gives_the_features():
    sent = messages(
        b"\xff", b"", example(FULL), example(FULL | {"image/tags": [b"b"]}), example(FULL | {"id": [1, 2]})
    )
    decoded = decode(sent, format="example")
    types = {feature.name: feature.type_text for feature in decoded.batch.features}
    assert types == {"id": "int64", "image/tags": "bytes[*]", "score": "float32"}
    assert decoded.row_messages.tolist() == [2, 3]
    assert decoded.faults[4].detail == (
        "id has several values. For a new dataset, a `schema` file can declare it as `int64[*]`"
    )


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"id": [0.5]}, "wrong-type: id holds a list of another type than int64"),
        ({"id": None}, "wrong-shape: id has no value. `evolve: true` makes it nullable. For a new dataset"),
        ({"score": [0.5, 0.5]}, "wrong-shape: score has several values"),
        (b"\x0a\x05\x0a", "truncated: the bytes end inside the Example"),
    ],
)
def test_a_bad_message_leaves_its_neighbours_alone(declared, change, fault):
    good = example(FULL)
    bad = change if isinstance(change, bytes) else example({k: v for k, v in (FULL | change).items() if v})
    decoded = decode(messages(good, bad, good), **declared())
    assert list(decoded.faults) == [1] and str(decoded.faults[1]).startswith(fault)
    assert stored_examples(decoded.batch) == [good, good]


def backwards(features):
    """Headrace's own encoding has the keys in their declared order, so this one shows any re-encoding."""
    entries = b"".join(example({name: values})[2:] for name, values in reversed(features.items()))
    return bytes([0x0A, len(entries)]) + entries


@pytest.mark.parametrize(
    "features", [{}, {"doubles": "float64"}, {"overrides": {"image/tags": {"shape": [2]}}}]
)
def test_stored_as_it_came_where_no_option_changes_it(declared, features):
    batch = decode(messages(backwards(FULL)), **declared(features=features)).batch
    assert stored_examples(batch) == [backwards(FULL)]


@pytest.mark.parametrize(
    ("features", "written", "stored"),
    [
        ({}, FULL | {"extra": [1]}, FULL),
        ({"exclude": ["image/*"]}, FULL, {"id": FULL["id"], "score": [0.5]}),
        ({"metadata": ["offset"]}, FULL, FULL | {"kafka-offset": [100]}),
        ({"include": ["id"], "overrides": {"id": {"name": "key"}}}, {"id": [3]}, {"key": [3]}),
        ({"include": ["id"], "overrides": {"id": {"dtype": "float32"}}}, {"id": [3]}, {"id": [3.0]}),
        (
            {"include": ["score"], "overrides": {"score": {"fill": -1}}},
            {},
            {"score": [-1.0], "score-present": [0]},
        ),
    ],
)
def test_encoded_again_where_something_changes(declared, features, written, stored):
    import tensorflow as tf

    (record,) = stored_examples(decode(messages(example(written)), **declared(features=features)).batch)
    assert tf.train.Example.FromString(record) == tf.train.Example.FromString(example(stored))


def test_a_padded_length_is_not_stored(declared):
    plain = backwards(FULL)
    padded = bytes([plain[0], plain[1] | 0x80]) + b"\x80" * 4 + b"\0" + plain[2:]
    (record,) = stored_examples(decode(messages(padded), **declared()).batch)
    assert example_class().FromString(record) == example_class().FromString(plain)


def test_undeclared_keys_are_reported_within_bounds(declared):
    decoder = decoder_for(**declared())
    decoded = decoder.decode(messages(*(example(FULL | {f"key{n}": [1]}) for n in range(300))))
    assert list(decoded.batch.rows()) == [ROW] * 300
    assert decoder.writers()[0].dropped_fields == tuple(f"key{n}" for n in range(100))


def test_a_message_that_decodes_to_a_great_size(declared):
    sent = messages(example({"ns": [0] * 10_000}), example({"ns": [1]}))
    decoded = decode(sent, **declared("ns: int64[*]", limits={"decoded_size": "64KiB"}))
    assert str(decoded.faults[0]) == "over-limit: it decodes to more than limits.decoded_size, 64 KiB"
    assert list(decoded.batch.rows()) == [{"ns": [1]}]


def test_a_declaration_as_people_save_it(declared):
    text = "\ufeff# Keys\r\n\r\non: int64  # A name, not a boolean.\r\n'1': \"bytes[*]\"\r\n"
    assert decoder_for(**declared(text)).reader.features.names == ["on", "1"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "it must give each feature's name and type"),
        ("[a, b]: int64", "it must give each feature's name and type"),
        ("a: [", "it is not YAML"),
        ("a: string", "the type of 'a' is not known. Use int64, float32 or bytes"),
        ("a: float32[256]", "A fixed length is a `shape`"),
        ("a: int64\na: bytes", "'a' is declared twice"),
        ("a: int64 or null\na-present: int64", "would both be the feature 'a-present'"),
    ],
)
def test_a_declaration_that_cannot_be_used(declared, text, error):
    with pytest.raises(ConfigError, match=error):
        decoder_for(**declared(text))


def test_added_keys_have_defaults_unless_they_are_required(declared):
    def propose(text, pinned=None):
        return TopicDecoder("events", TopicConfig(**declared(text)), None).propose(pinned)

    features = propose(DECLARED + "label: int64", propose("id: int64")).features
    defaults = {"id": None, "score-present": False, "score": 0.0, "image/tags": [], "label": None}
    assert {feature.name: feature.default for feature in features} == defaults
