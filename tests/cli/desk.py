"""A user's folder with a config for one topic, and the `headrace` command run in this process."""

import io
import json
import sys
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import fastavro
import pytest
import yaml
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from headrace.cli import run_command
from headrace.config import load_config
from headrace.ingest.service import Service

HEADRACE = Path(sys.executable).with_name("headrace")
NOTICE = "Compiling kernels for this machine. Later runs load them from a cache."


def without_notice(printed):
    """What a process would have printed if the tests' cache had held all its kernels."""
    return "".join(line for line in printed.splitlines(keepends=True) if NOTICE not in line)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def line(self, start):
        """The one line that starts so, with single spaces."""
        (found,) = (each for each in self.lines if each.startswith(start))
        return found

    @property
    def lines(self):
        return [" ".join(each.split()) for each in self.out.splitlines()]


def headrace(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["headrace", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        run_command()
    return Outcome(ending.value.code or 0, out.getvalue(), err.getvalue())


def record(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def array(items):
    return {"type": "array", "items": items}


def encode(schema, value):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, value)
    return body.getvalue()


class Desk:
    """Tests change `settings`, or its part `topic_settings`, before they run a command."""

    def __init__(self, folder, broker, topic="events", partitions=1, registry=None):
        self.folder, self.broker, self.topic, self.partitions = folder, broker, topic, partitions
        self.dataset = folder / "out" / topic
        self.topic_settings = {} if registry else {"framing": "none"}
        self.settings = {
            "kafka": broker.properties | {"fetch.wait.max.ms": 10, "group.protocol": "consumer"},
            "output": {"path": "out"},
            "http": {"port": 0},
            "topics": {topic: self.topic_settings},
        } | ({"schema_registry": registry.properties} if registry else {})
        broker.create_topic(topic, partitions)

    @property
    def config(self):
        return self.write("headrace.yaml", yaml.safe_dump(self.settings))

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def write_lines(self, rows, name="rows.jsonl"):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def use_schema(self, schema, name="schema.avsc", **topic_settings):
        self.topic_settings.update(topic_settings, schema=str(self.write(name, json.dumps(schema))))

    def produce(self, *arguments):
        return headrace("produce", self.config, self.topic, *arguments)

    def check(self):
        return headrace("check", self.config)

    def ingest(self):
        assert Service(load_config(self.config), until_end=True).run()

    def send(self, values, **options):
        """Each option is a list with one item for each value. By default the partitions take turns."""
        producer = Producer(self.broker.properties | {"log_level": 0, "enable.idempotence": True})
        for index, value in enumerate(values):
            own = {"partition": index % self.partitions} | {k: each[index] for k, each in options.items()}
            producer.produce(self.topic, value, **own)
        assert producer.flush(60) == 0

    def messages(self):
        """All that the topic holds, by the Kafka client alone."""
        quiet = {"group.id": "desk", "enable.partition.eof": True, "enable.auto.commit": False}
        with closing(Consumer(self.settings["kafka"] | quiet)) as consumer:
            consumer.assign([TopicPartition(self.topic, n, OFFSET_BEGINNING) for n in range(self.partitions)])
            messages, ends = [], 0
            while ends < self.partitions:
                message = consumer.poll(60)
                ends += bool(message.error())
                messages += [] if message.error() else [message]
        return messages

    def values(self):
        return [message.value() for message in self.messages()]

    def rows(self):
        """Ingest, and read back through `shard_dataset`."""
        from headrace import shard_dataset

        self.ingest()
        rows = []
        for batch in shard_dataset(self.dataset):
            lists = {
                k: v.to_list() if hasattr(v, "to_list") else v.numpy().tolist() for k, v in batch.items()
            }
            rows += [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        return rows
