"""to_arrow() and Parquet shards: their types and values, judged by fastavro, and the tools that take them."""

import io
import json
import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import fastavro
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf import descriptor_pb2, timestamp_pb2

import headrace
from tests.released import rides
from tests.shards.writing import both_formats
from tests.training.trips import array, encode, record, trip

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


# For each field: its Avro type, its Arrow type, and a value.
FIELDS = {
    "text": ("string", pa.string(), "é🚗"),
    "raw": ("bytes", pa.binary(), b"\xff\0"),
    "flag": ("boolean", pa.bool_(), True),
    "ratio": ("float", pa.float32(), 0.25),
    "suit": ({"type": "enum", "name": "Suit", "symbols": ["A", "B"]}, pa.string(), "B"),
    "price": (logical("bytes", "decimal", precision=5, scale=2), pa.float64(), Decimal("1.25")),
    "day": (logical("int", "date"), pa.date32(), date(1969, 7, 20)),
    "clock_ms": (logical("int", "time-millis"), pa.time32("ms"), time(1, 2, 3, 4000)),
    "clock_us": (logical("long", "time-micros"), pa.time64("us"), time(1, 2, 3, 4)),
    "at_ms": (logical("long", "timestamp-millis"), pa.timestamp("ms", "UTC"), NOON),
    "at_us": (logical("long", "timestamp-micros"), pa.timestamp("us", "UTC"), NOON + timedelta(0, 0, 1)),
    "local": (logical("long", "local-timestamp-micros"), pa.timestamp("us"), NOON.replace(tzinfo=None)),
    "words": (array(["null", "string"]), pa.list_(pa.string()), ["a", None, ""]),
    "days": (array(array(logical("int", "date"))), pa.list_(pa.list_(pa.date32())), [[], [NOON.date()]]),
}
EVENT = record("Event", id="long", **{name: ["null", kind] for name, (kind, *_) in FIELDS.items()})
COLUMNS = pa.schema({"id": pa.int64()} | {name: column for name, (_, column, _) in FIELDS.items()})


def event(id):
    return {"id": id} | {
        name: value if (id + place) % 3 else None for place, (name, (*_, value)) in enumerate(FIELDS.items())
    }


def by_fastavro(count):
    return [fastavro.schemaless_reader(io.BytesIO(encode(event(id), EVENT)), EVENT) for id in range(count)]


def assert_events(table, count):
    assert table.schema == COLUMNS
    table.validate(full=True)
    assert table.sort_by("id").to_pylist() == by_fastavro(count)


def table_of(batches):
    return batches.to_arrow().read_all()


@pytest.fixture
def events(trips):
    trips.use_schema(EVENT, features=None)
    return trips.send(range(30), event)


@both_formats
def test_shards_give_what_fastavro_reads(events, file_format):
    reader = events.ingest().batches(batch_size=7, shuffle=True).to_arrow()
    assert isinstance(reader, pa.RecordBatchReader)
    batches = list(reader)
    assert list(map(len, batches)) == [7, 7, 7, 7, 2]
    assert_events(pa.Table.from_batches(batches), 30)
    if file_format == "parquet":
        assert_events(pq.read_table(events.path / "data"), 30)


def test_a_topic_gives_what_fastavro_reads(events):
    assert_events(table_of(headrace.read_kafka(events.config, events.topic, batch_size=7)), 30)


def test_decoded_messages_give_what_fastavro_reads():
    bodies = [encode(event(id), EVENT) for id in range(5)]
    decoded = headrace.decode_avro_init(EVENT).decode([*bodies[:2], b"", *bodies[2:]])
    _, indexes, errors = decoded
    assert (len(indexes), list(errors)) == (5, [2])
    assert_events(decoded.to_arrow(), 5)
    assert_events(pickle.loads(pickle.dumps(decoded)).to_arrow(), 5)
    assert_events(headrace.decode_avro_init(EVENT).decode([]).to_arrow(), 0)


@both_formats
def test_times_outlast_a_schema_that_was_inferred(trips, file_format):
    """After a restart, from a cache and from a state, the schema is Headrace's own text, which has none."""
    trips.use_schema(EVENT, features=None, framing="container")
    del trips.settings["schema"]
    for ids in (range(3), range(3, 6)):
        trips.send_values([trips.container(map(event, ids))])
        trips.ingest()
    assert_events(table_of(trips.batches()), 6)
    for _ in range(2):
        assert_events(table_of(headrace.read_kafka(trips.config, trips.topic, cache=trips.folder / "c")), 6)
    with_dataset = trips.config | {"output": {"path": str(trips.path.parent)}}
    assert_events(table_of(headrace.read_kafka(with_dataset, trips.topic)), 6)


def test_a_dataset_of_the_first_release_has_text_and_gains_times_from_the_next_run(events):
    table = table_of(headrace.read_shards(rides.FOLDER / rides.TOPIC))
    assert table.sort_by("id").to_pylist() == rides.good(rides.STORED)

    (times,) = events.ingest().path.glob("_features/*-times.json")
    assert "timestamp" not in times.with_name("00000.json").read_text()
    times.unlink()
    columns = events.batches().to_arrow().schema
    assert [columns.field(name).type for name in ("text", "flag", "at_ms")] == ["string", "bool", "int64"]
    assert_events(table_of(events.ingest().batches()), 30)


@both_formats
def test_records_shapes_and_overrides(fleet, file_format):
    def flat(id):
        source = trip(id)
        engine, stops = source.pop("engine") or {}, source.pop("stops")
        inner = {f"engine.{name}": engine.get(name) for name in ("rpm", "oil")}
        return (
            source | inner | {f"stops.{name}": [each[name] for each in stops] for name in ("name", "waits")}
        )

    table = table_of(fleet.batches(batch_size=64))
    assert table.sort_by("id").to_pylist() == list(map(flat, range(600)))
    if file_format == "parquet":
        assert pq.read_table(fleet.path / "data").sort_by("id") == table.sort_by("id")


def test_a_record_of_nullable_fields_keeps_its_mask():
    schema = record("Row", box=["null", record("Box", size=["null", "int"])])
    bodies = [encode({"box": box}, schema) for box in (None, {"size": None}, {"size": 2})]
    assert headrace.decode_avro_init(schema).decode(bodies).to_arrow().to_pydict() == {
        "box-present": [False, True, True],
        "box.size": [None, None, 2],
    }


def test_a_label_is_a_column_and_a_vocabulary_numbers_it(fleet):
    table = table_of(fleet.batches(features="id", label="gear", label_vocabulary={"low": 5, "high": 9}))
    assert table.sort_by("id").to_pylist() == [
        {"id": id, "gear": [5, 9][id % 3 - 1]} for id in range(600) if id % 3
    ]
    with pytest.raises(headrace.HeadraceError, match="label_vocabulary lacks the label b'high'"):
        table_of(fleet.batches(label="gear", label_vocabulary=["low"]))
    names = [b"\0" * length for length in range(3)]
    table = table_of(fleet.batches(features="id", label="stops.name", label_vocabulary=names, batch_size=50))
    assert table.sort_by("id")["stops.name"].to_pylist() == [list(range(id % 4)) for id in range(600)]
    table = table_of(fleet.batches(features=["id", "engine.rpm"], label="engine-present"))
    assert table.sort_by("id")["engine-present"].to_pylist() == [id % 5 > 0 for id in range(600)]


def test_a_state_follows_the_batches_that_were_taken(fleet):
    batches, resumed = (fleet.batches(features="id", batch_size=100) for _ in range(2))
    reader = batches.to_arrow()
    reader.read_next_batch()
    resumed.load_state_dict(batches.state_dict())
    rest = table_of(resumed)
    assert len(rest) == 500
    assert rest == reader.read_all()


def test_protobuf_and_metadata(trips):
    file = descriptor_pb2.FileDescriptorSet()
    timestamp_pb2.DESCRIPTOR.CopyToProto(file.file.add())
    (trips.folder / "time.desc").write_bytes(file.SerializeToString())
    trips.settings |= {"format": "protobuf", "schema": str(trips.folder / "time.desc")}
    trips.settings["features"] = {"metadata": ["timestamp", "key"]}
    trips.send_values([timestamp_pb2.Timestamp(seconds=int(NOON.timestamp()), nanos=5).SerializeToString()])
    (row,) = table_of(trips.ingest().batches()).to_pylist()
    assert row.pop("kafka-timestamp").tzname() == "UTC"
    assert row == {"seconds": NOON, "nanos": 5, "kafka-key": None}


def test_json_schema(trips):
    properties = {"name": {"type": "string"}, "ok": {"type": "boolean"}}
    (trips.folder / "row.json").write_text(json.dumps({"type": "object", "properties": properties}))
    trips.settings |= {"format": "json", "schema": str(trips.folder / "row.json"), "features": None}
    trips.send_values([b'{"name": "a", "ok": false}', b"{}"])
    table = table_of(trips.ingest().batches())
    assert table == pa.table({"name": ["a", None], "ok": [False, None]})


def test_duckdb_polars_and_pandas(events):
    batches, expected = events.ingest().batches(batch_size=7), by_fastavro(30)
    arrow = batches.to_arrow()  # noqa: F841 - DuckDB finds it by its name.
    assert pa.table(duckdb.sql("from arrow order by id")).cast(COLUMNS).to_pylist() == expected
    assert polars.DataFrame(batches.to_arrow()).sort("id").to_dicts() == expected
    frame = batches.to_arrow().read_pandas().sort_values("id")
    assert frame.isna().to_numpy().tolist() == [[each is None for each in row.values()] for row in expected]
    assert (frame["at_ms"].max(), set(frame["text"].dropna())) == (NOON, {"é🚗"})


@both_formats
def test_a_query_that_stops_early_lets_the_process_end(fleet):
    program = (
        "import duckdb, headrace, sys\n"
        "trips = headrace.read_shards(sys.argv[1], batch_size=1).to_arrow()\n"
        "print(duckdb.sql('select id < 600 from trips limit 1').fetchall())\n"
        "assert 'tensorflow' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", program, fleet.path], timeout=100) == b"[(True,)]\n"


@both_formats
def test_only_a_service_that_writes_parquet_loads_pyarrow(trips, file_format):
    output = {"path": str(trips.folder / "out"), "format": file_format}
    kafka = trips.send(range(5)).config["kafka"] | {"group.protocol": "consumer"}
    config = trips.folder / "config.yaml"
    config.write_text(json.dumps(trips.config | {"kafka": kafka, "output": output, "http": {"port": 0}}))
    program = (
        "import sys\n"
        "from headrace.cli import app\n"
        "app(['run', sys.argv[1], '--until-end'], standalone_mode=False)\n"
        "print(sorted({'pandas', 'pyarrow', 'tensorflow'} & set(sys.modules)))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program, config], text=True)
    assert loaded == ("['pyarrow']\n" if file_format == "parquet" else "[]\n")
    assert len(table_of(trips.batches())) == 5
