"""Messages that Debezium and Connect wrote themselves. Capture.java says where captured.jsonl comes from."""

import io
import json
import random
from datetime import UTC, date, datetime, time
from pathlib import Path

import fastavro
import pytest
from fastavro.utils import generate_many

from headrace.config import TopicConfig
from headrace.decode.formats import typed_features
from headrace.decode.registry import Registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.errors import ConfigError
from headrace.features.feature import FeatureSet, LogicalType, ReaderSchema
from headrace.messages import Messages
from tests.decode.avro.generate import encode, record
from tests.decode.envelope.tables import numeric
from tests.decode.support import decode, decoder_for, messages, prefixed, save
from tests.needs import ROOT, public_data

CAPTURED = (Path(__file__).parent / "captured.jsonl").read_bytes().splitlines()
JSON = {"format": "json", "framing": "none", "envelope": "debezium"}


def since_1970(moment, digits):
    whole = int(moment.replace(microsecond=0).timestamp())
    return (whole * 10**6 + moment.microsecond) * 10**digits // 10**6


DAY, CLOCK = date(2026, 1, 31), time(12, 30, 45, 123456)
LOCAL, OF_DAY = datetime.combine(DAY, CLOCK, UTC), datetime.combine(date(1970, 1, 1), CLOCK, UTC)
TIMES = {
    "connect_date": (2, "date"),
    "connect_time": (1500, "time-millis"),
    "connect_timestamp": (since_1970(LOCAL.replace(hour=10), 3), "timestamp-millis"),
    "date": ((DAY - date(1970, 1, 1)).days, "date"),
    "time": (since_1970(OF_DAY, 3), "time-millis"),
    "micro_time": (since_1970(OF_DAY, 6), "time-micros"),
    "nano_time": (since_1970(OF_DAY, 9), None),
    "timestamp": (since_1970(LOCAL, 3), "local-timestamp-millis"),
    "micro_timestamp": (since_1970(LOCAL, 6), "local-timestamp-micros"),
    "nano_timestamp": (since_1970(LOCAL, 9), "local-timestamp-nanos"),
    "zoned_timestamp": (since_1970(LOCAL.replace(hour=10), 6), "timestamp-micros"),
    "zoned_time": (since_1970(OF_DAY.replace(hour=10), 6), "time-micros"),
    "iso_date": ((DAY - date(1970, 1, 1)).days, "date"),
    "iso_time": (since_1970(OF_DAY, 6), "time-micros"),
    "iso_timestamp": (since_1970(LOCAL, 6), "local-timestamp-micros"),
}
THING = {
    "id": 7,
    "small-present": True,
    "small": -3,
    "ratio": float("-inf"),
    "blob": b"\0\xffA",
    "price": -1234.56,
    "hundreds": 1200.0,
    "amount-present": True,
    "amount": 0.000123,
    "prices": [2.5],
    "by_name.key": [b"a"],
    "by_name.value": [b"\1"],
    "by_number.key": [4],
    "by_number.value": [0.5],
} | {name: number for name, (number, _) in TIMES.items()}


def test_json_with_its_schema_needs_no_other():
    decoder = decoder_for(sample := messages(*CAPTURED), **JSON)
    decoded = decoder.decode(sample)
    assert list(decoded.batch.rows()) == [THING | {"cdc-op": op} for op in (b"c", b"d")]
    assert list(decoded.faults) == [2, 3, 4] and "set `schema`" in decoded.faults[2].detail

    stored = FeatureSet.from_json(decoder.reader.features.to_json())
    typed = typed_features(ReaderSchema("json", decoder.reader.text, True, stored, "debezium"))
    assert {name: typed[name].logical_type for name in TIMES} == {
        name: unit for name, (_, unit) in TIMES.items()
    }
    assert typed["cdc-op"].logical_type == LogicalType.TEXT


@pytest.mark.parametrize("part", ["message", "event", "row"])
def test_json_without_its_schema_is_read_with_a_saved_one(tmp_path, part):
    message = json.loads(CAPTURED[0])
    saved = {"message": message, "event": message["schema"], "row": message["schema"]["fields"][1]}[part]
    decoded = decode(messages(*CAPTURED), **JSON, schema=save(tmp_path, saved, "saved.json"))
    assert list(decoded.batch.rows()) == [THING | {"cdc-op": op} for op in (b"c", b"d", b"u", b"r")]
    assert [fault.detail for fault in decoded.faults.values()] == [
        "it is a truncate event, which holds no row"
    ]


def test_older_rows_read_as_connects_defaults():
    sample = messages(CAPTURED[0])
    pinned = decoder_for(sample, **JSON, features={"include": ["id", "cdc-op"]}).reader
    features = decoder_for(**JSON).propose(pinned).features
    assert [features[name].default for name in ("price", "hundreds", "zoned_timestamp")] == [1.5, 300, 10**6]


def test_columns_added_to_a_json_schema_keep_their_types(tmp_path):
    schema = save(tmp_path, {"properties": {"id": {"type": "integer"}}, "required": ["id"]}, "row.json")
    decoder = TopicDecoder("events", TopicConfig(**JSON, schema=schema, evolve=True), None, may_extend=True)
    decoder.adopt(decoder.propose(None))
    with pytest.raises(SchemaOutgrown) as outgrown:
        decoder.decode(messages(CAPTURED[0]))
    decoder.adopt(outgrown.value.proposed)
    (row,) = decoder.decode(messages(CAPTURED[0])).batch.rows()
    assert THING.items() <= row.items() and decoder.reader.features["date"].logical_type == LogicalType.DATE


def test_connects_wrapper_around_rows_that_a_json_schema_describes(tmp_path):
    case = json.loads((ROOT / "tests/decode/cases/json_connect_envelope.json").read_text())
    (tmp_path / "s.json").write_text(case["schema"]["s.json"])
    sample = messages(*(each["text"].encode() for each in case["messages"]))
    for settings in ({"schema": tmp_path / "s.json"}, {"schema": ()}):
        decoded = decode(sample, **case["topic"] | settings)
        assert list(decoded.batch.rows()) == [each["features"] for each in case["messages"]]


@pytest.mark.parametrize("name", ["debezium_compact_avro_json.1", "debezium_non_compact_avro_json.1"])
def test_recorded_postgres_events(confluent, name):
    header, *lines = (line.split("^") for line in public_data(f"debezium/{name}").read_text().splitlines())
    ids = [
        confluent.register(f"events-{part}", text)
        for part, text in zip(("key", "value"), header, strict=True)
    ]
    key_schema, schema = map(json.loads, header)

    def parsed(avro, text):
        return next(iter(fastavro.json_reader(io.StringIO(text), avro))) if text.strip() else None

    keys = [parsed(key_schema, key) for key, _ in lines]
    events = [parsed(schema, value) for _, value in lines]
    events[0]["after"]["price"] = numeric("10.50")  # The recording has only nulls there.
    sample = Messages.of(
        [each and prefixed(ids[1], encode(schema, each)) for each in events],
        keys=[prefixed(ids[0], encode(key_schema, each)) for each in keys],
    )
    decoded = decode(sample, confluent, envelope="debezium", key={})
    rows, events = list(decoded.batch.rows()), [each for each in events if each]
    assert not decoded.faults and len(rows) == len(events) == len(lines) - 1
    for row, each in zip(rows, events, strict=True):
        columns = each["after"] or each["before"]
        assert (row["cdc-op"].decode(), row["kafka-key.order_id"]) == (each["op"], columns["order_id"])
        for column, value in columns.items():
            expected = (
                10.5 if isinstance(value, dict) else value.encode() if isinstance(value, str) else value
            )
            assert (row[column] if row.get(f"{column}-present", True) else None) == expected


def test_the_recorded_mysql_schema(tmp_path):
    path = public_data("debezium/debezium_avro_msg_schema.avsc")
    schema, row = json.loads(path.read_text()), {"id": 1, "first_name": "A", "last_name": "B", "email": "c"}
    source = dict.fromkeys(("version", "connector", "name", "db", "file"), "")
    source |= dict.fromkeys(("ts_ms", "server_id", "pos", "row"), 1)
    body = encode(schema, {"before": row | {"id": 2}, "after": row, "source": source, "op": "u"})
    (decoded,) = decode(messages(body), framing="none", schema=path, envelope="debezium").batch.rows()
    assert decoded == {"id": 1, "first_name": b"A", "last_name": b"B", "email": b"c", "cdc-op": b"u"}


@pytest.mark.parametrize("name", ["all-types", "complex-schema", "simple-schema"])
def test_plain_records_are_read_alike_with_and_without_envelopes(confluent, tmp_path, name):
    path = public_data(f"debezium/{name}.avsc")
    schema = json.loads(path.read_text())
    plain = json.loads(path.read_text().replace("logicalType", "note"))
    random.seed(1)
    rows = generate_many(plain, 20)
    sample = messages(*(encode(plain, row) for row in rows))
    expected = list(decode(sample, framing="none", schema=path).batch.rows())
    assert len(expected) == 20
    assert repr(list(decode(sample, framing="none", schema=path, envelope="connect").batch.rows())) == repr(
        expected
    )

    event = record("Envelope", before=["null", schema], after=["null", schema["name"]], op="string")
    prefix = prefixed(confluent.register("other", json.dumps(event)), b"")
    deletes = messages(*(prefix + b"\2" + value + b"\0\2d" for value in sample.values))
    decoded = decode(deletes, confluent, envelope="debezium")
    assert repr(list(decoded.batch.rows())) == repr([row | {"cdc-op": b"d"} for row in expected])

    confluent.register("events-value", path.read_text())
    decoder = TopicDecoder("events", TopicConfig(envelope="debezium"), Registry(confluent.properties))
    with pytest.raises(
        ConfigError, match=f"{schema['name']} is not a Debezium change event.*envelope: connect"
    ):
        decoder.propose(None)
