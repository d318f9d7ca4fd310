import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from tests.decode.avro.generate import array, encode, record
from tests.decode.support import rows_of

SCHEMA = record(id="long", tags=array("string"))


def bodies(first, count):
    return [encode(SCHEMA, {"id": n, "tags": [str(n)] * (n % 4)}) for n in range(first, first + count)]


def rows(first, count):
    return [{"id": n, "tags": [b"%d" % n] * (n % 4)} for n in range(first, first + count)]


@pytest.mark.parametrize("form", [dict, json.dumps, lambda schema: json.dumps(schema).encode("utf-8-sig")])
def test_a_schema_is_text_or_parsed(form):
    assert rows_of(headrace.decode_avro_init(form(SCHEMA)).decode(bodies(0, 3))) == rows(0, 3)


def test_threads_share_a_handle():
    handle = headrace.decode_avro_init(SCHEMA)
    batches = {first: bodies(first, 200 + first) for first in range(40)}
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(handle.decode, batches.values()))
    assert [rows_of(result) for result in results] == [rows(first, 200 + first) for first in batches]


def test_a_handle_is_pickled_with_its_reader_and_references():
    inner = record("Inner", x="int")
    writer, reader = record(a="Inner"), record(a="Inner", b=("string", "new"))
    handle = headrace.decode_avro_init(writer, reader_schema=reader, references=[inner])
    assert rows_of(pickle.loads(pickle.dumps(handle)).decode([b"\6"])) == [{"a.x": 3, "b": b"new"}]


def test_an_empty_batch_has_every_column():
    result = headrace.decode_avro_init(SCHEMA).decode([])
    assert {name: column.to_list() for name, column in result.columns.items()} == {"id": [], "tags": []}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [(b"\0\0", "list of messages"), ([b"\0\0", None], "index 1 is NoneType"), (["\0\0"], "index 0 is str")],
)
def test_what_is_not_a_list_of_bytes(given, complaint):
    with pytest.raises(headrace.HeadraceError, match=complaint):
        headrace.decode_avro_init(SCHEMA).decode(given)


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ('{"type": "record",\n "name": }', "line 2"),
        (record(speed="flaot"), "speed.*flaot.*did you mean 'float'"),
        (record(a=["int", "int"]), "int"),
        ({"type": "enum", "name": "E"}, "symbols"),
    ],
)
def test_a_wrong_schema_names_its_place(schema, complaint):
    with pytest.raises(headrace.HeadraceError, match=complaint):
        headrace.decode_avro_init(schema)


def test_it_needs_no_tensorflow():
    script = """
import sys, headrace
assert "numba" not in sys.modules
print(headrace.decode_avro_init('"long"').decode([b"T"]).columns["value"].values, "tensorflow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[42] False\n"


def test_arrow_is_the_same_with_columns_without_them_and_after_pickling():
    handle = headrace.decode_avro_init(SCHEMA)
    full, bare = handle.decode(bodies(0, 9)), handle.decode(bodies(0, 9), columns=False)
    assert (list(tuple.__getitem__(full, 0)), bare.columns) == (["id", "tags"], {})
    for result in (full, bare, *(pickle.loads(pickle.dumps(each)) for each in (full, bare))):
        assert result.to_arrow().to_pylist() == [{"id": n, "tags": [str(n)] * (n % 4)} for n in range(9)]
