"""Hostile input is refused by the limit's name. It runs in a child under caps on memory and CPU time."""

import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import pytest

import headrace
from tests.decode.avro.generate import array, encode, record
from tests.decode.framed import CODECS, container
from tests.decode.support import decode, messages

MEMORY_CAP_BYTES, CPU_CAP_SECONDS = 2 * 2**30, 200


def set_caps():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_SECONDS, CPU_CAP_SECONDS))


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_caps) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def errors_of(writer, bodies, reader=None):
    return headrace.decode_avro_init(writer, reader_schema=reader).decode(bodies).errors


def container_faults(values, limits):
    decoded = decode(messages(*values), framing="container", limits=limits)
    return len(decoded.batch), [str(fault) for fault in decoded.faults.values()]


def long(number):
    return encode("long", number)


def doubling(levels, leaf):
    schema = record("L0", x=leaf)
    for level in range(1, levels + 1):
        schema = record(f"L{level}", a=schema, b=f"L{level - 1}")
    return schema


def test_2_to_the_60_nulls_cost_nothing(capped):
    assert capped(errors_of, record(id="int", gaps=array("null")), [b"\2" + long(2**60) + b"\0"]) == {}


@pytest.mark.parametrize("item", ["int", ["null", "string"], "double", array("null")])
def test_a_count_that_the_body_cannot_hold(capped, item):
    errors = capped(errors_of, record(items=array(item), id="int"), [long(2**60) + b"\0\0", b"\0\0"])
    assert list(errors) == [0]
    assert errors[0].startswith("truncated")


def test_2_to_the_60_items_of_no_width(capped):
    schema = array({"type": "fixed", "name": "Nothing", "size": 0})
    assert "limits.decoded_size, 256 MiB" in capped(errors_of, schema, [long(2**60) + b"\0"])[0]


def test_a_large_default_in_each_of_many_items(capped):
    writer, reader = array(record("Item")), array(record("Item", note=("string", "x" * 100_000)))
    assert "limits.decoded_size" in capped(errors_of, writer, [long(1_000_000) + b"\0"], reader)[0]


def test_nulls_that_each_stand_for_a_wide_record(capped):
    wide = record("Wide", **{f"f{index}": "double" for index in range(2000)})
    errors = capped(errors_of, array(["null", wide]), [long(100_000) + bytes(100_001)])
    assert "limits.decoded_size" in errors[0]


def test_a_container_that_claims_2_to_the_60_empty_records(capped):
    schema = record(nothing={"type": "fixed", "name": "Nothing", "size": 0})
    good = container(schema, [{"nothing": b""}])
    sync = good[-16:]
    rows, (fault,) = capped(container_faults, [good + long(2**60) + b"\0" + sync, good], {})
    assert (rows, "limits.decoded_size" in fault) == (1, True)


@pytest.mark.parametrize("codec", CODECS[1:])
def test_a_compression_bomb(capped, codec):
    bomb, good = container("bytes", [bytes(2**21)], codec), container("bytes", [b"x"], codec)
    rows, (fault,) = capped(container_faults, [bomb, good], {"message_size": "1MiB"})
    assert (rows, fault) == (1, "over-limit: it decompresses to more than limits.message_size, 1 MiB")


def test_a_bomb_larger_than_the_memory_cap(capped):
    import cramjam

    frame = bytes(cramjam.zstd.compress(bytes(2**24)))
    block = frame * (2 * MEMORY_CAP_BYTES // 2**24)
    good = container("bytes", [b"x"], "zstandard")
    rows, (fault,) = capped(
        container_faults, [good + long(1) + long(len(block)) + block + good[-16:], good], {}
    )
    assert (rows, fault) == (1, "over-limit: it decompresses to more than limits.message_size, 64 MiB")


@pytest.mark.parametrize("leaf", ["int", "null"])
def test_a_schema_that_doubles_at_each_level(capped, leaf):
    with pytest.raises(headrace.HeadraceError, match="limit of"):
        capped(errors_of, doubling(50, leaf), [])


@pytest.mark.parametrize(("leaf", "errors"), [("int", [0]), ("null", [])])
def test_a_dropped_field_that_doubles_at_each_level(capped, leaf, errors):
    writer, reader = record(id="int", tree=doubling(50, leaf)), record(id="int")
    assert list(capped(errors_of, writer, [b"\2"], reader)) == errors


def test_nesting(capped):
    def nested(levels):
        return '{"type": "array", "items": ' * levels + '"int"' + "}" * levels

    assert capped(errors_of, nested(60), [b"\0"]) == {}
    for levels in (65, 100_000):
        with pytest.raises(headrace.HeadraceError, match="64"):
            capped(errors_of, nested(levels), [])


def test_a_recursive_value_that_is_too_deep(capped):
    linked_list = record("Node", next=["null", "Node"])
    errors = capped(errors_of, linked_list, [b"\2" * 50 + b"\0", b"\2" * 1_000_000 + b"\0"])
    assert list(errors) == [1]
    assert "limit of 64 levels" in errors[1]


def test_features(capped):
    def wide(count):
        return record(**{f"f{index}": "int" for index in range(count)})

    assert capped(errors_of, wide(10_000), [bytes(10_000)]) == {}
    with pytest.raises(headrace.HeadraceError, match="10,000 features"):
        capped(errors_of, wide(10_001), [])


def test_schema_size(capped):
    with pytest.raises(headrace.HeadraceError, match="4 MiB"):
        capped(errors_of, json.dumps(record(id="int") | {"doc": "x" * 2**22}), [])
