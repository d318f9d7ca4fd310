"""Apache Kafka and a schema registry on loopback, with topics full of workloads."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from confluent_kafka import Producer

from benchmarks.workloads import Workload
from headrace.demo.registry import EmbeddedRegistry
from tests.needs import CACHE
from tests.servers.apache_kafka import ApacheKafka

_FLUSH_EVERY = 50_000
_FLUSH_BYTES = 900 * 2**20
_FIRST_PROTOBUF_TYPE = b"\0"


@dataclass(frozen=True)
class Topic:
    name: str
    workload: Workload
    messages: int
    schemas: dict[int, str]
    """By registry id."""
    values: list[bytes]
    """The workload's pool, framed. The topic holds it over and over."""
    config: dict[str, Any]
    """Headrace's config for this topic, all but `output`."""


@dataclass(frozen=True)
class Stage:
    kafka: ApacheKafka
    registry: EmbeddedRegistry
    folder: Path

    @contextmanager
    def topic(self, workload: Workload, messages: int, partitions: int = 4) -> Iterator[Topic]:
        name = f"{workload.name}-{messages}-{partitions}"
        ids = [
            self.registry.register(f"{name}-value", each, workload.format.upper())
            for each in workload.schemas
        ]
        prefixes = [_prefix(workload, schema_id) for schema_id in ids]
        values = [prefix + body for prefix, body in zip(cycle(prefixes), workload.bodies)]
        self.kafka.create_topic(name, partitions, {"file.delete.delay.ms": "0"})
        self._fill(name, values, messages, partitions, workload.compression)
        config = {
            "kafka": self.kafka.properties,
            "schema_registry": self.registry.properties,
            "topics": {name: {"format": workload.format, "framing": workload.framing}},
        }
        yield Topic(name, workload, messages, dict(zip(ids, workload.schemas, strict=True)), values, config)
        self.kafka.delete_topic(name)

    def _fill(
        self, topic: str, values: list[bytes], messages: int, partitions: int, compression: str
    ) -> None:
        producer = Producer(
            self.kafka.properties
            | {"linger.ms": 50, "enable.idempotence": True, "log_level": 3, "compression.type": compression}
        )
        flush_every = min(_FLUSH_EVERY, _FLUSH_BYTES // len(values[0]))
        for index, value in enumerate(islice(cycle(values), messages), 1):
            producer.produce(topic, value, partition=index % partitions)
            if index % flush_every == 0:
                producer.flush()
        producer.flush()


@contextmanager
def staged() -> Iterator[Stage]:
    # Under the project, because /tmp may be held in memory, where fsync costs nothing.
    CACHE.mkdir(exist_ok=True)
    with (
        ApacheKafka() as kafka,
        EmbeddedRegistry() as registry,
        tempfile.TemporaryDirectory(dir=CACHE) as folder,
    ):
        yield Stage(kafka, registry, Path(folder))


def _prefix(workload: Workload, schema_id: int) -> bytes:
    if workload.framing != "confluent":
        return b""
    return b"\0" + schema_id.to_bytes(4) + (_FIRST_PROTOBUF_TYPE if workload.format == "protobuf" else b"")
