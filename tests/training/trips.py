"""A topic of trips, whose schema has every kind of feature, and ways to read it back."""

import io
import json
from functools import partial
from itertools import pairwise

import fastavro
import numpy as np

import headrace
from headrace.config import load_config
from headrace.ingest.service import Service
from headrace.kafka.sender import Sender

NOON_MS = 1_767_268_800_000  # 2026-01-01T12:00:00Z
BAD = b"\x02"


def record(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def array(items):
    return {"type": "array", "items": items}


TRIP = record(
    "Trip",
    id="long",
    car="string",
    jd="double",
    gear=["null", "string"],
    engine=["null", record("Engine", rpm="float", oil=["null", "double"])],
    tyres=["null", array("float")],
    stops=array(record("Stop", name="bytes", waits=array(["null", "int"]))),
    failure=["null", "boolean"],
)
OVERRIDES = {"jd": {"dtype": "float64"}, "engine.oil": {"dtype": "float64"}, "tyres": {"shape": [2]}}


def trip(id):
    return {
        "id": id,
        "car": f"car{id % 23}",
        "jd": 2458000.5 + id * 1e-7,
        "gear": [None, "low", "high"][id % 3],
        "engine": None if id % 5 == 0 else {"rpm": id % 7 / 2, "oil": None if id % 2 else id / 3},
        "tyres": None if id % 4 == 0 else [id, -id],
        "stops": [{"name": b"\0" * n, "waits": [id, None][:n]} for n in range(id % 4)],
        "failure": None if id % 10 == 9 else id % 7 > 3,
    }


def encode(datum, schema=TRIP):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, datum)
    return body.getvalue()


class Trips:
    """Tests change `config`, or `settings`, its topic's part, before they read."""

    def __init__(self, broker, topic, folder, partitions=3, file_format="tfrecord", **creation):
        self.file_format = file_format
        self.broker, self.topic, self.folder, self.partitions = broker, topic, folder, partitions
        self.create = partial(broker.create_topic, topic, partitions, **creation)
        self.create()
        self.settings = {"framing": "none", "features": {"overrides": OVERRIDES}}
        self.config = {"kafka": dict(broker.properties), "topics": {topic: self.settings}}
        self.path = folder / "out" / topic
        self.use_schema(TRIP)

    def use_schema(self, schema, **settings):
        (self.folder / "schema.avsc").write_text(json.dumps(schema))
        self.settings |= {"schema": str(self.folder / "schema.avsc"), **settings}
        self.schema = schema

    def send(self, ids, make=trip):
        """Trip n goes to partition n mod the count, n minutes after noon."""
        schema = fastavro.parse_schema(self.schema)
        with Sender(self.broker.properties, self.topic) as sender:
            for id in ids:
                at = {"partition": id % self.partitions, "timestamp_ms": NOON_MS + id * 60_000}
                sender.send(encode(make(id), schema), **at)
        return self

    def container(self, records):
        file = io.BytesIO()
        fastavro.writer(file, self.schema, records)
        return file.getvalue()

    def send_values(self, values, partition=0, headers=None):
        with Sender(self.broker.properties, self.topic) as sender:
            for value in values:
                sender.send(value, partition=partition, headers=headers)

    def ingest(self, **output):
        kafka = self.config["kafka"] | {"group.protocol": "consumer"}
        output = {"path": str(self.folder / "out"), "format": self.file_format, **output}
        config = load_config(self.config | {"kafka": kafka, "output": output, "http": {"port": 0}})
        assert Service(config, until_end=True).run()
        return self

    def live(self, **options):
        return headrace.kafka_dataset(self.config, self.topic, **options)

    def stored(self, **options):
        return headrace.shard_dataset(self.path, **options)

    def batches(self, **options):
        return headrace.read_shards(self.path, **options)


def listed(tensor):
    """Of a tensor or an array. RaggedTensor.to_list runs an op for every row."""
    if isinstance(tensor, np.ndarray):
        return tensor.tolist()
    if isinstance(tensor, tuple):
        return tensor.to_list()
    if not hasattr(tensor, "row_splits"):
        return tensor.numpy().tolist()
    values = listed(tensor.values)
    return [values[start:end] for start, end in pairwise(listed(tensor.row_splits))]


def rows(dataset):
    """A dict for each row. A label is under "label"."""
    found = []
    for batch in dataset:
        tensors = {**batch[0], "label": batch[1]} if isinstance(batch, tuple) else batch
        columns = zip(*map(listed, tensors.values()), strict=True)
        found += [dict(zip(tensors, values, strict=True)) for values in columns]
    return found


def by_id(dataset):
    return sorted(rows(dataset), key=lambda row: row["id"])


def id_batches(dataset):
    return [listed((batch[0] if isinstance(batch, tuple) else batch)["id"]) for batch in dataset]


def ids(dataset):
    return [id for batch in id_batches(dataset) for id in batch]
