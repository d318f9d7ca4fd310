"""Real data through Apache Kafka and `headrace run`, with a stop in the middle, and back by TensorFlow."""

import csv
import io
import json
from operator import itemgetter

import fastavro
import pytest

from headrace.shards.dataset import Dataset
from tests.decode.avro import reference
from tests.decode.support import exactly
from tests.examples import parse_with_tensorflow, stored_form
from tests.ingest.replica import Replica
from tests.ingest.rig import encode
from tests.needs import public_data

PARTITIONS = 3


def ingest_with_a_restart(rig, values):
    """Return the stored rows, in the order in which their messages were sent."""
    rig.broker.create_topic(rig.topic, PARTITIONS)
    rig.topic_settings["features"] = {"doubles": "float64", "metadata": ["partition", "offset"]}
    rig.output["roll"] = {"records": 1000}
    half = len(values) // 2 // PARTITIONS * PARTITIONS
    with Replica(rig.write_config()) as replica:
        send_in_turn(rig, values[:half])
        replica.wait_for_metric("read_messages_total", half)
        send_in_turn(rig, values[half:-1])
        assert replica.terminate() == 0, replica.log
    assert rig.shards()
    rig.send(values[-1:], partition=(len(values) - 1) % PARTITIONS)
    rig.run_to_end()

    features = Dataset(str(rig.path)).features
    rows = [row for shard in rig.shards() for row in parse_with_tensorflow(shard, features)]
    rows.sort(key=itemgetter("kafka-offset", "kafka-partition"))
    return [{name: value for name, value in row.items() if not name.startswith("kafka-")} for row in rows]


def send_in_turn(rig, values):
    for partition in range(PARTITIONS):
        rig.send(values[partition::PARTITIONS], partition)


def rows_checked_by_fastavro(container):
    blocks = fastavro.block_reader(io.BytesIO(container))
    schema = reference.without_logical_types(json.loads(blocks.metadata["avro.schema"]))
    parsed, types = fastavro.parse_schema(schema, _ignore_default_error=True), reference.linked(schema)
    for block in blocks:
        bodies = io.BytesIO(block.bytes_.getvalue())
        for _ in range(block.num_records):
            value = reference.resolve(reference.read(bodies, types), types, types)
            assert reference.agrees_with_fastavro(
                value, fastavro.schemaless_reader(block.bytes_, parsed), types
            )
            yield stored_form(reference.flatten(value, types))


def test_car_sensors(rig, registry):
    schema = json.loads(public_data("car-sensor/cardata-v1.avsc").read_text())
    kinds = {field["name"]: {"float": float, "int": int}[field["type"]] for field in schema["fields"]}
    with public_data("car-sensor/car-sensor-data.csv").open() as file:
        lines = list(csv.reader(file))[1:]
    records = [
        {name: kind(cell) for (name, kind), cell in zip(kinds.items(), line[2:], strict=True)}
        for line in lines
    ]
    rig.use_registry(registry)
    parsed, schema_id = fastavro.parse_schema(schema), rig.register(registry, schema)
    values = [encode(record, parsed, schema_id) for record in records]
    expected = [fastavro.schemaless_reader(io.BytesIO(value[5:]), parsed) for value in values]
    assert len(expected) == 10_000
    assert exactly(ingest_with_a_restart(rig, values)) == exactly(expected)


@pytest.mark.parametrize(
    ("files", "copies", "rows"), [("ZTF*.avro", 2, 4), ("avro_multi_alerts.avro", 6, 11)]
)
def test_ztf_alerts(rig, files, copies, rows):
    containers = [path.read_bytes() for path in sorted(public_data("ztf-alerts").glob(files))]
    expected = [row for container in containers for row in rows_checked_by_fastavro(container)]
    assert len(expected) == rows
    rig.topic_settings.clear()
    rig.topic_settings["framing"] = "container"
    assert exactly(ingest_with_a_restart(rig, containers * copies)) == exactly(expected * copies)
