import pytest
from google.protobuf import text_format

from headrace import chunked
from headrace.chunked.protos import ChunkedMessage
from headrace.errors import HeadraceError
from tests.chunked.samples import Everything, ManyFields, StringNode, canonical, random_message


def layout(text):
    return text_format.Parse(text, ChunkedMessage())


def entry(*steps, chunk=0):
    path = " ".join(
        f"field_tag {{ {f'field: {step}' if isinstance(step, int) else step} }}" for step in steps
    )
    return f"chunked_fields {{ {path} message {{ {'' if chunk is None else f'chunk_index: {chunk}'} }} }}"


@pytest.mark.parametrize("max_size", [1, 50, 1000, 10**6])
@pytest.mark.parametrize("kind", [Everything, ManyFields])
def test_random_messages_come_back_equal(kind, max_size):
    for seed in range(25):
        message = random_message(kind, seed)
        before = canonical(message)
        merged = chunked.merge(*chunked.split(message, max_size=max_size), kind())
        assert canonical(merged) == before == canonical(message), seed


def test_chunks_keep_to_the_size_unless_one_value_is_larger():
    message = Everything(packed=range(-5000, 5000), texts=["t" * 90] * 100, blob=b"b" * 5000)
    for index in range(50):
        message.by_name[str(index)].children.add(many_double=[0.5] * 10 * index)
    chunks, _ = chunked.split(message, max_size=1000)
    assert [chunk for chunk in chunks if len(chunk) > 1000] == [message.blob]


def test_a_message_that_fits_is_one_chunk():
    message = Everything(text="small", packed=[1, 2])
    assert chunked.split(message) == ([message.SerializeToString()], layout("chunk_index: 0"))


def test_a_proto2_string_that_is_not_utf8_survives():
    message = Everything.FromString(b"\x1a\x20" + b"\xff" * 32)
    assert canonical(chunked.merge(*chunked.split(message, max_size=8), Everything())) == canonical(message)


def test_deep_nesting_leaves_the_description_parsable():
    root = node = StringNode()
    for _ in range(120):
        node = node.child_nodes.add(val="v" * 20)
    chunks, description = chunked.split(root, max_size=10)
    assert (
        chunked.merge(chunks, ChunkedMessage.FromString(description.SerializeToString()), StringNode())
        == root
    )


def test_keys_that_tensorflow_would_cut_are_in_no_path():
    message = Everything(by_long={key: Everything(blob=b"b" * 100) for key in (-5, 2**40)})
    _, description = chunked.split(message, max_size=10)
    assert [each.field_tag[1].map_key.i64 for each in description.chunked_fields if each.field_tag] == [-5]


def test_max_size_is_checked():
    with pytest.raises(HeadraceError, match="max_size must be from 1"):
        chunked.split(Everything(), max_size=0)


@pytest.mark.parametrize(
    ("path", "chunk", "expected"),
    [
        ([3], "é".encode(), Everything(text="é")),
        ([7], b"BLUE", Everything(colour=7)),
        ([100], b"-1.5", Everything(one_double=-1.5)),
        ([103], b"18446744073709551615", Everything(one_uint64=2**64 - 1)),
        ([107], b"false", Everything(one_bool=False)),
        ([1, 1, 5], b"\xff", Everything(child={"child": {"blob": b"\xff"}})),
        ([2, "index: 0"], Everything(text="m"), Everything(children=[{"text": "m"}])),
        ([9, 'map_key { s: "" }', 3], b"t", Everything(by_name={"": Everything(text="t")})),
        # TensorFlow aborts on the next three, and cuts the key of the last.
        ([4, "index: 0"], b"t", Everything(texts=["t"])),
        ([16, "index: 0"], b"-3", Everything(packed=[-3])),
        ([11, "map_key { boolean: false }"], b"b", Everything(by_flag={False: b"b"})),
        ([10, "map_key { i64: 1099511627776 }"], b"", Everything(by_long={2**40: Everything()})),
    ],
)
def test_a_path_reaches_every_kind_of_place(path, chunk, expected):
    assert chunked.merge([chunk], layout(entry(*path)), Everything()) == expected


def test_the_target_is_kept_and_a_later_scalar_replaces_an_earlier_one():
    description = layout(entry(5, chunk=1) + entry(5, chunk=0) + entry(4, "index: 0", chunk=1))
    merged = chunked.merge([b"zero", b"one"], description, Everything(texts=["a", "b"]))
    assert merged == Everything(blob=b"zero", texts=["one", "b"])


@pytest.mark.parametrize(
    ("description", "chunk", "complaint"),
    [
        (entry(77), b"", "Everything has no field 77"),
        (entry(1, chunk=1), b"", "there is no chunk 1"),
        (entry("index: 0"), b"", "an index or key where a field of Everything belongs"),
        (entry(2), b"", "Everything.children needs an index"),
        (entry(2, "index: 1"), b"", "index 1 skips elements of Everything.children"),
        (entry(9, "index: 0"), b"", "Everything.by_name needs a key"),
        (entry(9, "map_key { i32: 1 }"), b"", "wrong type of key for Everything.by_name"),
        (entry(3, 1), b"", "past Everything.text, which is not a message"),
        (entry(3, chunk=None), b"", "names no chunk"),
        (entry(3), b"\xff", "chunk 0 is not a value for Everything.text"),
        (entry(3), Everything(), "chunk 0 is not a value for Everything.text"),
        (entry(7), b"GREEN", "not a value for Everything.colour"),
        (entry(104), b"4294967296", "not a value for Everything.one_int32"),
        (entry(1), b"\x0a\x05", "chunk 0 is not a valid Everything"),
        (entry(1), StringNode(), "chunk 0 has the type StringNode, not Everything"),
        (entry(*[1] * 101), b"", "deeper than the limit of 100"),
    ],
)
def test_a_bad_description_is_named(description, chunk, complaint):
    with pytest.raises(HeadraceError, match=complaint):
        chunked.merge([chunk], layout(description), Everything())
