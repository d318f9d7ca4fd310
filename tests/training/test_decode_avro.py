import json

import pytest
import tensorflow as tf

import headrace
from tests.decode.avro.generate import array, encode, record

SCHEMA = record(id="int", ok="boolean", score=["null", "double"], name="string", grid=array(array("float")))
FLAT = record(id="long", speed="float", name=["null", "string"])
FLAT_BODIES = [
    encode(FLAT, {"id": 1, "speed": 0.5, "name": "a"}),
    encode(FLAT, {"id": 2, "speed": 1, "name": None}),
]
FLAT_TYPES = [tf.int64, tf.float32, tf.string]
HANDLE = headrace.decode_avro_init(SCHEMA)


def body(n):
    row = {
        "id": n,
        "ok": n % 2 == 0,
        "score": n / 3 if n % 3 else None,
        "name": f"n{n}",
        "grid": [[n]] * (n % 3),
    }
    return encode(SCHEMA, row)


def plain(tensors):
    def convert(tensor):
        value = tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy()
        return value.tolist() if hasattr(value, "tolist") else value

    return tf.nest.map_structure(convert, tensors)


@pytest.mark.parametrize("schema", [HANDLE, SCHEMA, json.dumps(SCHEMA), tf.constant(json.dumps(SCHEMA))])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_handle_and_text_give_the_same(schema, wrap):
    tensors = wrap(lambda bodies: headrace.decode_avro(bodies, schema))(tf.constant([body(2), body(3)]))
    assert plain(tensors) == {
        "id": [2, 3],
        "ok": [True, False],
        "score-present": [True, False],
        "score": [2 / 3, 0],
        "name": [b"n2", b"n3"],
        "grid": [[[2], [2]], []],
    }
    assert [tensors[name].dtype for name in ("id", "ok", "score", "grid")] == [
        tf.int32,
        tf.bool,
        tf.float64,
        tf.float32,
    ]


def test_a_scalar():
    decoded = plain(headrace.decode_avro(body(2), HANDLE))
    assert (decoded["id"], decoded["name"], decoded["grid"]) == (2, b"n2", [[2], [2]])


@pytest.mark.parametrize("shape", [[2, 3], [None, 3], [None, None]])
def test_any_rank_keeps_its_static_shape(shape):
    traced = tf.function(lambda bodies: headrace.decode_avro(bodies, HANDLE)).get_concrete_function(
        tf.TensorSpec(shape, tf.string)
    )
    assert traced.structured_outputs["id"].shape.as_list() == shape
    assert traced.structured_outputs["grid"].shape.as_list() == [*shape, None, None]
    decoded = plain(traced(tf.reshape([body(n) for n in range(6)], [2, 3])))
    assert decoded["id"] == [[0, 1, 2], [3, 4, 5]]
    assert decoded["grid"] == [[[], [[1]], [[2], [2]]], [[], [[4]], [[5], [5]]]]


def test_an_empty_batch():
    assert plain(headrace.decode_avro(tf.constant([], tf.string), HANDLE))["grid"] == []


def test_parallel_map():
    batches = tf.data.Dataset.from_tensor_slices([body(n) for n in range(400)]).batch(10, drop_remainder=True)
    decoded = batches.map(lambda bodies: headrace.decode_avro(bodies, HANDLE), num_parallel_calls=4)
    assert decoded.element_spec["name"].shape == [10]
    assert [name for batch in decoded for name in batch["name"].numpy()] == [b"n%d" % n for n in range(400)]


def test_a_bad_message_is_named_by_its_index():
    with pytest.raises(tf.errors.InvalidArgumentError, match="index 1, 0: truncated: the body ends inside"):
        headrace.decode_avro([[body(1)], [body(2)[:-1]]], HANDLE)


def test_ignore_errors_drops_the_batch_and_goes_on():
    bodies = tf.data.Dataset.from_tensor_slices([body(0), body(1), body(2), b"", body(4)]).batch(2)
    decoded = bodies.map(lambda batch: headrace.decode_avro(batch, HANDLE)).ignore_errors()
    assert [batch["id"].numpy().tolist() for batch in decoded] == [[0, 1], [4]]


def test_a_dtype_list_gives_fields_in_order():
    assert plain(headrace.decode_avro(FLAT_BODIES, FLAT, FLAT_TYPES)) == [[1, 2], [0.5, 1], [b"a", b""]]
    with_mask = headrace.decode_avro(FLAT_BODIES, FLAT, [tf.int64, tf.float32, tf.bool, tf.string])
    assert plain(with_mask)[2] == [True, False]


def test_a_schema_known_only_at_run_time():
    signature = [tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.string)]
    decode = tf.function(
        lambda bodies, text: headrace.decode_avro(bodies, text, FLAT_TYPES), input_signature=signature
    )
    assert plain(decode(FLAT_BODIES, json.dumps(FLAT))) == [[1, 2], [0.5, 1], [b"a", b""]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="dtype has 3 types, for 1 field"):
        decode(FLAT_BODIES, '"long"')
    with pytest.raises(headrace.HeadraceError, match="needs `dtype`"):
        tf.function(headrace.decode_avro).get_concrete_function(*signature)


def test_a_wrong_dtype_names_its_field():
    with pytest.raises(headrace.HeadraceError, match="dtype gives float64 for speed, a float32"):
        headrace.decode_avro(FLAT_BODIES, FLAT, [tf.int64, tf.float64, tf.string])
