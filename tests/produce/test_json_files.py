"""The records of a file of JSON, judged by the json module."""

import io
import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import Fault
from headrace.produce.json_files import JsonFile
from tests.cli.desk import array

VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text('a ,]["\\\né', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("k }", max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


def reader(text, max_bytes=1000, records_are_arrays=False):
    return JsonFile(io.StringIO(text), max_bytes, lambda: records_are_arrays)


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_an_array_gives_its_items_wherever_the_reads_end(items, indent, read_chars):
    with patch("headrace.produce.json_files._READ_CHARS", read_chars):
        records = list(reader(json.dumps(items, indent=indent)))
    assert records == [json.dumps(each, separators=(",", ":")).encode() for each in items]


@pytest.mark.parametrize(
    ("text", "records_are_arrays", "records"),
    [
        ("[1, 2]\n", False, [b"1", b"2"]),
        ("[1, 2]\n", True, [b"[1, 2]"]),
        ("[1]\n\n[2]\n", False, [b"[1]", b"[2]"]),
        ("\n[\n[1],\n[2]]\n", True, [b"[1]", b"[2]"]),
        ("{}\n\ufeff{}\n", False, [b"{}", b"{}"]),
        (f"[{'10,' * 999}10]", False, [b"10"] * 1000),
    ],
)
def test_an_array_is_a_record_only_where_it_can_be_one(text, records_are_arrays, records):
    assert list(reader(text, records_are_arrays=records_are_arrays)) == records


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[\n1,\n2\n", ", line 4: the file ends inside its array"),
        ("[\n1\n2]", ", line 3: expected , or ]"),
        ("[\n1,\n]", ", line 3: this is not JSON"),
        ('[\n{"a":\n x}' + ",1" * 2000, ", line 3: this is not JSON"),
        ("[\n1]\n[2]", ", line 3: there is more after the end"),
        ("[1] x", ", line 1: there is more after the end"),
        (f'[\n1,\n"{"a" * 200_000}"]', ", line 3, item 2: it is past limits.message_size"),
        (f"[\n[{'1,' * 200_000}1]]", ", line 2, item 1: it is past limits.message_size"),
        ('[\n"\udce9"]', ", line 2, item 1: this is not UTF-8"),
    ],
    ids=range(9),
)
def test_a_mistake_is_named_with_its_line(text, error):
    records = reader(text)
    with pytest.raises(Fault) as raised:
        list(records)
    assert f"{records.location}: {raised.value.detail}".startswith(error)


def test_an_array_for_a_topic_with_no_schema(desk):
    desk.topic_settings.update(format="json", framing="none")
    path = desk.write("a.json", '\ufeff[\r\n  {"id": "a b", "x": NaN},\r\n  {"id": 7, "x": 1.10}\r\n]\r\n')
    assert desk.produce(path, "--key", "id").out == "Sent 2 records to events.\n"
    sent = [(each.key(), each.value()) for each in desk.messages()]
    assert sent == [(b"a b", b'{"id":"a b","x":NaN}'), (b"7", b'{"id":7,"x":1.10}')]


def test_a_lone_line_is_one_record_of_a_schema_for_arrays(desk):
    desk.use_schema(array("int"), framing="none")
    assert desk.produce(desk.write("a.jsonl", "[1, 2]\n")).code == 0
    assert desk.values() == [b"\4\2\4\0"]
