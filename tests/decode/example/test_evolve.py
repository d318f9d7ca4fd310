"""Feature lists, and keys that come and go, on messages that TensorFlow wrote."""

import pytest

from tests.decode.evolving import Evolving
from tests.decode.example.generate import decoded_by, reader_of
from tests.decode.stored import example, stored_examples
from tests.decode.support import decode, decoder_for, messages

pytestmark = pytest.mark.kernels

CLICKS = [[1, 2], [3]]


def sequence(context, **feature_lists):
    import tensorflow as tf

    def feature(values):
        return tf.train.Example.FromString(example({"": values})).features.feature[""] if values else {}

    lists = {name: tf.train.FeatureList(feature=map(feature, steps)) for name, steps in feature_lists.items()}
    features = tf.train.Example.FromString(example(context)).features
    return tf.train.SequenceExample(
        context=features, feature_lists={"feature_list": lists}
    ).SerializeToString()


@pytest.fixture
def declared(tmp_path):
    def config(text):
        (tmp_path / "keys.yaml").write_text(text)
        return {"format": "example", "schema": tmp_path / "keys.yaml"}

    return config


@pytest.mark.parametrize("asking", [{"evolve": True}, {"features": {"include": ["user", "clicks"]}}])
@pytest.mark.parametrize("is_declared", [False, True])
def test_feature_lists_read_as_in_tensorflows_parser(declared, asking, is_declared):
    import tensorflow as tf

    bodies = [sequence({"user": [7]}, clicks=steps) for steps in (CLICKS, [], [[], [4]])] + [
        example({"user": [8]})
    ]
    config = declared("user: int64\nclicks: int64[*, *]") if is_declared else {"format": "example"}
    batch = decode(messages(*bodies), **config, **asking).batch
    _, parsed, _ = tf.io.parse_sequence_example(bodies, None, {"clicks": tf.io.RaggedFeature(tf.int64)})
    assert batch["clicks"].to_list() == parsed["clicks"].to_list() == [CLICKS, [], [[], [4]], []]
    for stored in map(tf.train.SequenceExample.FromString, stored_examples(batch)):
        assert "clicks" in stored.context.feature and not stored.HasField("feature_lists")


def test_unasked_they_are_left_out_and_named():
    sent = messages(sequence({"user": [7]}, clicks=CLICKS), sequence({"user": [7]}, later=[[0.5]]))
    decoder = decoder_for(sent, format="example")
    assert stored_examples(decoder.decode(sent).batch) == [example({"user": [7]})] * 2
    assert decoder.left_out(decoder.reader) == ["clicks"]
    assert decoder.writers()[0].dropped_fields == ("later",)


def test_damage_in_feature_lists_counts_only_if_they_are_read(declared):
    sent = messages(example({"user": [7]}) + b"\x12\x02\x0a\x05")
    assert list(decode(sent, format="example").batch.rows()) == [{"user": 7}]
    read = decode(sent, **declared("user: int64\nclicks: int64[*,*]"), evolve=True)
    assert read.faults[0].reason == "truncated"


def test_a_step_of_another_type():
    run = Evolving([sequence({}, clicks=steps) for steps in (CLICKS, [[1], [0.5], [2]])], format="example")
    assert run.rows == [{"clicks": CLICKS}] and run.faults[1].reason == "wrong-type"


def test_a_message_with_only_feature_lists_says_how_to_store_them():
    sent = messages(sequence({}, clicks=CLICKS))
    assert "`evolve: true` or `features.include`" in decode(sent, format="example").faults[0].detail
    for remedy in ({"evolve": True}, {"evolve": False, "features": {"include": ["clicks"]}}):
        assert Evolving([sequence({}, clicks=CLICKS)], format="example", **remedy).rows == [
            {"clicks": CLICKS}
        ]


def test_whichever_comes_second_to_a_name_gets_a_suffix():
    both = sequence({"a": [1], "b": [2]}, a=[[3]], b=[[4]])
    run = Evolving([sequence({"a": [1]}, b=[[4]]), both], format="example")
    assert run.rows[1] == {"a": 1, "b-context-present": True, "b-context": 2, "b": [[4]], "a-steps": [[3]]}


def test_keys_that_come_and_go():
    sent = [
        example({"id": [1]}),
        sequence({"id": [2], "x": [0.5], "tags": [b"a", b"b"]}, clicks=CLICKS),
        example({}),
    ]
    absent = {"tags": [], "x-present": False, "x": 0.0, "clicks": []}
    assert Evolving(sent, format="example").rows == [
        {"id-present": True, "id": 1, **absent},
        {"id-present": True, "id": 2, "tags": [b"a", b"b"], "x-present": True, "x": 0.5, "clicks": CLICKS},
        {"id-present": False, "id": 0, **absent},
    ]


def test_a_bad_message_extends_nothing():
    bad = [example({"id": [0.5], "x": [1]}), example({"id": [2], "x": [1]}).replace(b"x", b"\xff")]
    run = Evolving([example({"id": [1]}), *bad], format="example")
    assert [fault.reason for fault in run.faults.values()] == ["wrong-type", "malformed"]
    assert len(run.versions) == 1


def test_messages_with_the_same_new_keys_share_a_fault():
    bodies = [example({"id": [n], f"key{n % 150}": [n]}) for n in range(600)]
    _, faults = decoded_by(reader_of({"id": ("int64", "")}, evolves=True), bodies)
    assert len(faults) == 600 and len(set(faults.values())) == 150
    assert all(f'"key{n % 150}"' in fault.writer.text for n, fault in faults.items())


def test_a_reader_that_cannot_extend_drops_new_keys():
    decoded = decode(
        messages(example({"id": [1]}), example({"id": [2], "x": [1]})), format="example", evolve=True
    )
    assert list(decoded.batch.rows()) == [{"id": 1}, {"id": 2}]


def test_a_declaration_that_changes_a_type_is_refused_until_its_remedy_is_followed(declared):
    (pinned,) = Evolving([example({"id": [1], "x": [1]})], format="example").versions
    sent, config = [example({"id": [2], "x": [0.5]})], declared("id: int64\nx: float32")
    detail = Evolving(sent, None, pinned, **config).faults[0].detail
    assert "x is declared as float32 and read as int64. Exclude `x`" in detail
    assert Evolving(sent, None, pinned, **config, features={"exclude": ["x"]}).rows == [{"id": 2}]
