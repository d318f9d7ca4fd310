import json
import re

import pytest

from headrace.decode.advice import sample_warnings
from headrace.errors import ConfigError, Reason
from tests.decode.avro.generate import encode, record
from tests.decode.envelope.tables import (
    BIGINT,
    INT,
    NUMERIC,
    TEXT,
    TIMESTAMP_3,
    TIMESTAMP_6,
    TIMESTAMPTZ,
    as_avro,
    decimal,
    event,
    event_schema,
    nullable,
    numeric,
    struct,
    to_json,
    unscaled,
)
from tests.decode.framed import container
from tests.decode.protobuf.protos import compiled, message_class, save_set
from tests.decode.support import decode, decoder_for, messages, prefixed, reasons, save

JSON = {"format": "json", "framing": "none"}
COLUMNS = {"id": INT, "note": TEXT}
ROW = {"id": 1, "note": "a"}


def changes(converter, *events, **settings):
    """Each event is (columns, op, row)."""
    sample = messages(
        *(converter.write(event_schema(columns), event(op, row)) for columns, op, row in events)
    )
    return decode(sample, converter.registry, **converter.settings, envelope="debezium", **settings)


def column(decoded, name):
    return decoded.batch[name].to_list()


def details(decoded):
    return [fault.detail for fault in decoded.faults.values()]


def test_events_with_no_row_are_bad_and_say_why(converter):
    events = [("t", None), ("c", ROW), ("d", None), ("u", None), ("xy", ROW), ("d", ROW | {"id": 2})]
    decoded = changes(converter, *((COLUMNS, *each) for each in events))
    assert (column(decoded, "id"), column(decoded, "cdc-op")) == ([1, 2], [b"c", b"d"])
    assert decoded.row_messages.tolist() == [1, 5] and set(reasons(decoded).values()) == {Reason.WRONG_TYPE}
    for detail, cause in zip(
        details(decoded), ("truncate", "`before` is null", "`after` is null", "`op`"), strict=True
    ):
        assert cause in detail


def test_a_logical_message_is_bad_and_a_plain_row_is_another_type(converter):
    logical = struct("io.debezium.MessageValue", op=TEXT, source=TEXT, message=TEXT)
    sample = messages(
        converter.write(logical, {"op": "m", "source": "", "message": ""}),
        converter.write(event_schema(COLUMNS), event("c", ROW)),
        converter.write(struct("Flat", **COLUMNS), ROW),
        None,
    )
    decoded = decode(sample, converter.registry, **converter.settings, envelope="debezium")
    assert reasons(decoded) == {0: Reason.WRONG_TYPE, 2: Reason.INCOMPATIBLE_SCHEMA}
    assert "logical message" in details(decoded)[0] and "set `envelope: connect`" in details(decoded)[1]
    assert column(decode(sample[2:], converter.registry, **converter.settings, envelope="connect"), "id") == [
        1
    ]


def test_settings_use_the_columns_own_names(converter):
    overrides = {"total": {"name": "sum", "fill": -1}, "at": {"dtype": "float64"}, "cdc-op": {"name": "op"}}
    columns = COLUMNS | {"total": nullable(NUMERIC), "at": TIMESTAMPTZ, "unread": TIMESTAMPTZ}
    row = ROW | {"at": "1970-01-01T00:00:01Z", "unread": "no time"}
    events = (
        (columns, "c", row | {"total": numeric("0.1"), "unread": row["at"]}),
        (columns, "d", row | {"total": None}),
    )
    decoded = changes(converter, *events, features={"exclude": ["note", "unread"], "overrides": overrides})
    assert list(decoded.batch.rows()) == [
        {"id": 1, "sum-present": True, "sum": 0.1, "at": 1e6, "op": b"c"},
        {"id": 1, "sum-present": False, "sum": -1, "at": 1e6, "op": b"d"},
    ]


NANO_TIME, MICRO_TIME = (
    {"type": "int64", "name": f"io.debezium.time.{unit}Time"} for unit in ("Nano", "Micro")
)


@pytest.mark.parametrize(("old", "new", "value"), [(INT, TEXT, "x"), (MICRO_TIME, NANO_TIME, 1)])
def test_an_errors_remedy_works_as_printed(converter, old, new, value, caplog):
    events = ({"id": INT, "x": old}, "c", {"id": 1, "x": 1}), (COLUMNS | {"x": new}, "c", ROW | {"x": value})
    (detail,) = details(changes(converter, *events))
    assert "after" not in detail
    decoded = changes(
        converter, *events, features={"exclude": re.findall("add `(.*)` to features.exclude", detail)}
    )
    assert column(decoded, "id") == [1, 1] and "dropped: note" in caplog.text


def test_a_column_may_change_how_it_writes_decimals_and_times(converter):
    def version(total_type, total, at_type, at):
        columns = {"totals": {"type": "array", "items": nullable(total_type)}, "at": nullable(at_type)}
        return columns, "c", {"totals": [None, total], "at": at}

    events = [
        version(decimal(2), unscaled("1.25"), TIMESTAMP_6, 5),
        version(NUMERIC, numeric("-0.001"), TIMESTAMPTZ, "1970-01-01T01:00:02+01:00"),
        version(NUMERIC, numeric("7"), TIMESTAMPTZ, "yesterday"),
        version(decimal(4), unscaled("3.0001"), TIMESTAMP_3, 5),
        version(NUMERIC, numeric("0"), TIMESTAMPTZ, None),
    ]
    for order in (1, -1):
        decoded = changes(converter, *events[::order])
        assert column(decoded, "totals")[::order] == [[0, 1.25], [0, -0.001], [0, 3.0001], [0, 0]]
        assert column(decoded, "at")[::order] == [5, 2_000_000, 5000, 0]
        assert list(decoded.faults) == [2] and details(decoded) == ["at is not a time in ISO 8601"]


@pytest.mark.parametrize("other_types", [None, "skip"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_schema_describes_the_event_or_the_row(converter, tmp_path, is_whole, other_types):
    read = {"id": BIGINT, "at": TEXT, "total": {"type": "double"}}
    path = save(
        tmp_path, as_avro(event_schema(read, source=["other"]) if is_whole else struct("Order", **read))
    )
    columns, row = (
        COLUMNS | {"at": TIMESTAMPTZ, "total": decimal(1)},
        ROW | {"at": "text", "total": unscaled("0.5")},
    )
    decoded = changes(converter, (columns, "u", row), schema=path, evolve=True, other_types=other_types)
    assert list(decoded.batch.rows()) == [{"id": 1, "at": b"text", "total": 0.5, "cdc-op": b"u"}]


def test_binary_events_with_no_writer_schema_need_the_whole_one(tmp_path):
    with pytest.raises(ConfigError, match="must describe the whole change event"):
        decoder_for(framing="none", envelope="debezium", schema=save(tmp_path, record(id="int")))


def test_a_cut_avro_event_names_its_column(tmp_path):
    schema = as_avro(event_schema(COLUMNS))
    sample = messages(encode(schema, event("c", ROW))[:4])
    decoded = decode(sample, framing="none", envelope="debezium", schema=save(tmp_path, schema))
    assert details(decoded) == ["the body ends inside note"]


def test_a_container_of_events_is_good_or_bad_as_a_whole():
    schema = as_avro(event_schema({"id": INT, "at": TIMESTAMPTZ}))
    good, bad = (event("c", {"id": 1, "at": at}) for at in ("1970-01-01T00:00Z", "never"))
    files = [good, event("d", good["after"])], [good, bad], [], [good, event("t", None)], [good]
    decoded = decode(
        messages(*(container(schema, each) for each in files)), framing="container", envelope="debezium"
    )
    assert list(decoded.faults) == [1, 3] and decoded.row_messages.tolist() == [0, 0, 4]
    assert column(decoded, "cdc-op") == [b"c", b"d", b"c"]


def test_batches_end_at_whole_containers_under_a_size_limit():
    schema = as_avro(event_schema({"ids": {"type": "array", "items": INT}}))
    sample = messages(
        *(container(schema, [event("c", {"ids": [0] * 100})] * count) for count in (3, 9, 3, 3))
    )
    decoder = decoder_for(sample, framing="container", envelope="debezium", limits={"decoded_size": 4000})
    rows, faults = [], []
    while sample:
        decoded = decoder.decode(sample)
        rows += decoded.messages.offsets[decoded.row_messages].tolist()
        faults += [(decoded.messages.offsets[index], each.reason) for index, each in decoded.faults.items()]
        assert len(decoded.batch) == len(decoded.row_messages)
        sample = sample[len(decoded.messages) :]
    assert (rows, faults) == ([100] * 3 + [102] * 3 + [103] * 3, [(101, Reason.OVER_LIMIT)])


def test_a_json_delete_needs_only_its_key():
    others = {"note": TEXT, "total": decimal(2), "at": TIMESTAMPTZ, "place": struct("Place", x=INT)}
    schema = event_schema({"id": INT, "age": nullable(INT)} | others)
    whole = ROW | {"total": unscaled("1.00"), "at": "1970-01-01T00:00Z", "place": {"x": 1}}
    events = [
        event("d", {"id": 2}),
        event("d", {"id": 3} | dict.fromkeys(others)),
        event("u", whole, before={"id": 1}),
        event("c", {"id": 4}),
        event("d", {"id": None}),
    ]
    sample = messages(*(to_json({"schema": schema, "payload": each}) for each in events))
    decoded = decode(sample, **JSON, envelope="debezium")
    zeros = {"age-present": False, "age": 0, "note": b"", "total": 0, "at": 0, "place.x": 0, "cdc-op": b"d"}
    assert list(decoded.batch.rows())[:2] == [zeros | {"id": 2}, zeros | {"id": 3}]
    assert details(decoded) == [
        "note is missing or null, and the schema says string",
        "it is a delete whose `before` has no value, so it holds no row",
    ]


def test_a_json_delete_from_an_older_writer_has_a_later_columns_default():
    old, new = event_schema({"id": INT}), event_schema({"id": INT, "count": INT | {"default": 7}})
    pairs = [(new, event("c", {"id": 1, "count": 2})), (old, event("d", {"id": 1}))]
    sample = messages(*(to_json({"schema": schema, "payload": each}) for schema, each in pairs))
    assert decode(sample, **JSON, envelope="debezium").batch["count"].to_list() == [2, 7]


@pytest.mark.parametrize("envelope", ["connect", "debezium"])
def test_a_null_payload_gives_no_row(envelope):
    schema, value = (
        (struct("R", **COLUMNS), ROW) if envelope == "connect" else (event_schema(COLUMNS), event("c", ROW))
    )
    pairs = [(None, None), (nullable(schema), None), (schema, value)]
    sample = messages(*(to_json({"payload": payload, "schema": each}) for each, payload in pairs), b"null")
    decoded = decode(sample, **JSON, envelope=envelope)
    assert not decoded.faults and decoded.row_messages.tolist() == [2]
    assert "payload is null" in details(decode(sample[:1], **JSON, envelope=envelope))[0]


def test_damaged_wrappers_and_values():
    schema = struct("R", blob={"type": "bytes"}, total=decimal(2), amount=NUMERIC)
    good = {"blob": b"", "total": b"\1", "amount": numeric("1")}
    payloads = [
        good,
        good | {"blob": "é"},
        good | {"total": "1.5"},
        good | {"amount": {"scale": 2**70, "value": ""}},
    ]
    schemas = [{"type": "int128"}, {"type": "array"}, decimal("many"), struct("R", **{"": INT}), {}]
    deep = b'{"type":"array","items":' * 400 + b'{"type":"int8"}' + b"}" * 400
    sample = messages(
        *(to_json({"schema": schema, "payload": each}) for each in payloads),
        *(to_json({"schema": each, "payload": 1}) for each in schemas),
        b'{"schema":%b,"payload":1}' % deep,
        b'{"schema":%b,"payload":%b}' % (to_json(schema), b"[" * 100_000 + b"]" * 100_000),
        b'{"schema":{"type"',
    )
    decoded = decode(sample, **JSON, envelope="connect")
    expected = [Reason.WRONG_TYPE] * 3 + [Reason.MALFORMED] * 6 + [Reason.OVER_LIMIT, Reason.TRUNCATED]
    assert list(reasons(decoded).values()) == expected and column(decoded, "total") == [0.01]
    assert [each.split()[0] for each in details(decoded)[:3]] == ["blob", "total", "amount"]


def test_a_wrapper_may_have_a_byte_order_mark_and_spaces_but_is_one_row():
    wrapper = {"payload": ROW | {"note": '"}\\'}, "schema": struct("R", **COLUMNS)}
    text = json.dumps(wrapper, indent=1).encode()
    several = to_json(wrapper | {"payload": [ROW, ROW]})
    decoded = decode(messages(text, b"\xef\xbb\xbf" + text, several, text), **JSON, envelope="connect")
    assert column(decoded, "note") == [b'"}\\'] * 3 and reasons(decoded) == {2: Reason.WRONG_TYPE}


def test_pairs_inside_pairs_keep_the_fields_after_them():
    def pairs(values):
        return {"type": "map", "keys": INT, "values": values}

    schema = struct("R", m=pairs(pairs(decimal(1))), id=INT)
    rows = [{"m": [[n, [[2, unscaled("0.5")], [3, unscaled("-1.5")]]], [4, []]], "id": n} for n in (7, 8)]
    sample = messages(*(to_json({"schema": schema, "payload": row}) for row in rows))
    assert list(decode(sample, **JSON, envelope="connect").batch.rows()) == [
        {"m.key": [n, 4], "m.value.key": [[2, 3], []], "m.value.value": [[0.5, -1.5], []], "id": n}
        for n in (7, 8)
    ]


def test_a_row_with_columns_called_schema_and_payload_is_no_wrapper(tmp_path):
    path = save(tmp_path, record(schema="string", payload="string"))
    decoded = decode(messages(b'{"schema": "a", "payload": "b"}'), **JSON, envelope="connect", schema=path)
    assert list(decoded.batch.rows()) == [{"schema": b"a", "payload": b"b"}]


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (BIGINT, 5, 5),
        (TEXT, "a", b"a"),
        (NUMERIC, numeric("0.5"), 0.5),
        (TIMESTAMPTZ, "1970-01-01T00:00:01Z", 10**6),
    ],
)
def test_connect_takes_values_that_are_no_records(converter, schema, value, expected):
    sample = messages(converter.write(schema, value))
    decoded = decode(sample, converter.registry, **converter.settings, envelope="connect")
    assert list(decoded.batch.rows()) == [{"value": expected}]


def test_json_schemas_from_a_registry(confluent):
    def properties(**schemas):
        indexed = {
            name: each | {"connect.index": index} for index, (name, each) in enumerate(schemas.items())
        }
        return {"type": "object", "properties": indexed}

    total = {"title": decimal(2)["name"], "connect.type": "bytes", "connect.parameters": {"scale": "2"}}
    columns = properties(
        total=total | {"type": "number"}, at={"type": "string", "title": TIMESTAMPTZ["name"]}
    )
    row = {"oneOf": [{"type": "null"}, columns]}
    by_connect = json.dumps(properties(before=row, after=row, op={"type": "string"}))
    at = "1970-01-01T00:00:01Z"
    for text, written, expected in (
        (by_connect, unscaled("1.25"), 10**6),
        (by_connect.replace("connect.", "x."), 1.25, at.encode()),
    ):
        value = prefixed(
            confluent.register("other", text, "JSON"), to_json(event("d", {"total": written, "at": at}))
        )
        decoded = decode(messages(value), confluent, format="json", envelope="debezium")
        assert [column(decoded, name) for name in ("total", "at", "cdc-op")] == [[1.25], [expected], [b"d"]]


PROTO = """syntax = "proto3"; package shop;
message Envelope {
  Value before = 1; Value after = 2; string source = 3; string op = 5;
  message Value { int32 id = 1; string note = 2; }
}"""


@pytest.mark.parametrize("has_registry", [True, False])
def test_protobuf_events(confluent, tmp_path, has_registry):
    envelope = message_class("shop.Envelope", file := compiled(PROTO))
    events = [envelope(after=ROW, op="c"), envelope(op="t"), envelope(before={"id": 2}, source="x", op="d")]
    prefix, settings = b"", {"framing": "none", "schema": save_set(tmp_path / "events.pb", file)}
    if has_registry:
        prefix, settings = prefixed(confluent.register("events-value", PROTO, "PROTOBUF"), b"\0"), {}
    sample = messages(*(prefix + each.SerializeToString() for each in events))
    decoded = decode(sample, confluent, format="protobuf", envelope="debezium", **settings)
    assert list(decoded.batch.rows()) == [
        {"id": 1, "note": b"a", "cdc-op": b"c"},
        {"id": 2, "note": b"", "cdc-op": b"d"},
    ]
    assert column(
        decode(sample, confluent, format="protobuf", envelope="connect", **settings), "after.id"
    ) == [1, 0, 0]


def test_an_envelope_that_is_not_set_is_named(converter, tmp_path):
    def advised(sample, **settings):
        warnings = sample_warnings(
            decoder_for(sample, converter.registry, **converter.settings, **settings), sample
        )
        return re.findall(r"`envelope: (\w+)`", " ".join(warnings))

    is_json = converter.settings["format"] == "json"
    given = {"schema": save(tmp_path, as_avro(struct("R", id=nullable(INT))))} if is_json else {}
    events = messages(converter.write(event_schema(COLUMNS), event("c", ROW)))
    rows = messages(converter.write(struct("R", **COLUMNS), ROW))
    assert advised(events, **given) == advised(events, **given, envelope="connect") == ["debezium"]
    assert advised(rows, **given) == (["connect"] if is_json else [])
    assert advised(events, **given, envelope="debezium") == advised(rows, **given, envelope="connect") == []
