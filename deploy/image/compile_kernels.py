"""Fills Numba's cache during the image's build, by using a little of everything.

Numba compiles a kernel for the types that it is called with, so only real use gives the right ones.
"""

import io
import json
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import fastavro
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.field_mask_pb2 import FieldMask

import headrace
from headrace import chunked
from headrace.cli import app
from headrace.config import Config, TopicConfig, load_config
from headrace.decode.example.message import example_class
from headrace.decode.framing.unframe import unframe
from headrace.demo.broker import EmbeddedBroker
from headrace.demo.feed import feed
from headrace.demo.registry import EmbeddedRegistry
from headrace.ingest.service import Service
from headrace.kafka.sender import Sender
from headrace.messages import NO_MESSAGES

NEEDS_TENSORFLOW = "headrace.frameworks.tensorflow"  # The image has none.
PAIRS = {"type": "array", "items": "long"}
PIECE_BYTES = 2048
SMALL_SHARDS = {"records": 20}  # So that `compact` has something to merge.
VIEW = """{"type": "record", "name": "View", "fields": [
{"name": "id", "type": "string"}, {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
{"name": "flags", "type": {"type": "map", "values": "string"}},
{"name": "recent", "type": {"type": "array", "items": "string"}}
]}"""
PRICE = b"""{"payload": {"at": "2026-01-31T12:00:00Z", "price": "AQ==", "code": "AQ=="},
"schema": {"type": "struct", "fields": [
{"field": "at", "type": "string", "name": "io.debezium.time.ZonedTimestamp"},
{"field": "code", "type": "bytes"},
{"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal",
 "parameters": {"scale": 2}}
]}}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, EmbeddedBroker() as broker, EmbeddedRegistry() as registry:
        settings = configure(Path(folder), broker, registry)
        config = load_config(settings | {"output": {"path": folder, "roll": SMALL_SHARDS}})
        for topic in config.topics:
            broker.create_topic(topic)
        send_samples(config)
        Service(config, until_end=True).run()
        parquet = {"path": f"{folder}/parquet", "format": "parquet", "roll": SMALL_SHARDS}
        Service(load_config(settings | {"output": parquet}), until_end=True).run()
        for dataset in (f"{folder}/readings", f"{folder}/parquet/readings"):
            read_dataset(dataset)
            run_commands(dataset, Path(folder, "baseline.json"))
        replay_dead_letter(settings, Path(folder))
        decode_without_a_dataset(settings)
        use_chunked_file(Path(folder, "mask"))
    for framing in ("glue", "length-prefixed"):  # A Glue topic could not be ingested without AWS.
        unframe(NO_MESSAGES, TopicConfig.model_construct(format="protobuf", framing=framing))
    if missed := list(uncompiled_kernels()):
        sys.exit(f"{Path(__file__).name} must do something that reaches {', '.join(missed)}")


def configure(folder: Path, broker: EmbeddedBroker, registry: EmbeddedRegistry) -> dict[str, Any]:
    descriptors = FileDescriptorSet()
    FieldMask.DESCRIPTOR.file.CopyToProto(descriptors.file.add())
    (folder / "mask.desc").write_bytes(descriptors.SerializeToString())
    (folder / "objects.json").write_text('{"type": "array", "items": {"type": "object"}}')
    (folder / "view.avsc").write_text(VIEW)
    views = {"format": "json", "framing": "none", "schema": str(folder / "view.avsc"), "time": "at"}
    overrides = {"flags": {"keys": ["ranker"]}, "recent": {"shape": [2], "fit": "last"}}
    join = {
        "rows": "views",
        "labels": {"likes": {"key": "id", "within": "1m"}},
        "lookups": {"views": {"key": "id"}},
        "sample": {"keep": 0.5, "where": "likes = 0", "by": "id"},
    }
    topics = {
        "readings": {"splits": {"by": "vehicle", "fractions": {"train": 0.5, "eval": 0.5}}},
        "pairs": {"framing": "container", "features": {"overrides": {"value": {"shape": [2]}}}},
        "masks": {"format": "protobuf", "framing": "none", "schema": str(folder / "mask.desc")},
        "objects": {"format": "json", "framing": "none", "schema": str(folder / "objects.json")},
        "examples": {"format": "example"},
        "prices": {"format": "json", "framing": "none", "envelope": "connect"},
        "views": views
        | {"where": "id != ''", "features": {"overrides": overrides, "add": {"hour": 'hour("at")'}}},
        "likes": views,
    }
    return {
        "kafka": broker.properties,
        "schema_registry": registry.properties,
        "http": {"port": 0},
        "topics": topics,
        "joins": {"liked": join},
    }


def send_samples(config: Config) -> None:
    feed(config, 100, threading.Event())
    with Sender(config.kafka, "pairs") as sender:
        for row in ([1, 2], [1, 2, 3]):  # The second has the wrong shape, and is taken out of its batch.
            container = io.BytesIO()
            fastavro.writer(container, PAIRS, [row])
            sender.send(container.getvalue())
    with Sender(config.kafka, "masks") as sender:
        large = FieldMask(paths=["path"] * PIECE_BYTES)
        chunked.produce(sender.producer, "masks", large, max_size=PIECE_BYTES)
    with Sender(config.kafka, "objects") as sender:
        sender.send(b'[{"n": 2.5}]')
    with Sender(config.kafka, "prices") as sender:
        sender.send(PRICE)
    for topic in ("views", "likes"):
        with Sender(config.kafka, topic) as sender:
            for name in (b"a", b""):
                sender.send(
                    b'{"id": "%s", "at": 1700000000000, "flags": {"ranker": "x"}, "recent": ["y"]}' % name
                )
    with Sender(config.kafka, "examples") as sender:
        example = example_class()()
        example.features.feature["id"].int64_list.value.append(1)
        sender.send(example.SerializeToString())


def read_dataset(dataset: str) -> None:
    words = headrace.vocabulary(dataset, "vehicle")
    headrace.vocabulary(dataset, "vehicle", extend=words[:1])
    headrace.statistics(dataset)
    for encoding in (words, len(words)):
        list(headrace.read_shards(dataset, shuffle=True, label="failing", encode={"vehicle": encoding}))
    headrace.read_shards(dataset).to_arrow().read_all()


def run_commands(dataset: str, baseline: Path) -> None:
    baseline.write_text(run_command("inspect", dataset, "--json"))
    run_command("drift", dataset, str(baseline))
    run_command("compact", dataset)
    run_command("erase", dataset, "--by", "vehicle", "--value", headrace.vocabulary(dataset, "vehicle")[0])
    run_command("verify", dataset)


def replay_dead_letter(settings: dict[str, Any], folder: Path) -> None:
    config = folder / "headrace.yaml"
    config.write_text(json.dumps(settings | {"output": {"path": str(folder)}}))
    run_command("replay", str(config), "pairs")


def run_command(*arguments: str) -> str:
    with redirect_stdout(io.StringIO()) as output:
        if code := app(list(arguments), standalone_mode=False):
            sys.exit(f"{arguments[0]} exited with {code}:\n{output.getvalue()}")
    return output.getvalue()


def decode_without_a_dataset(settings: dict[str, Any]) -> None:
    list(headrace.read_kafka(settings, "readings"))
    headrace.message_decoder(settings, "objects")([b'[{"n": 2.5}]'])
    headrace.decode_avro_init(PAIRS).decode([b"\0"])


def use_chunked_file(prefix: Path) -> None:
    chunked.write(prefix, FieldMask(paths=["path"] * PIECE_BYTES), max_size=PIECE_BYTES)
    chunked.read(prefix, FieldMask())


def uncompiled_kernels() -> Iterator[str]:
    package = Path(chunked.__file__).parent.parent
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if not module.startswith(NEEDS_TENSORFLOW):
            for name in re.findall(r"^@(?:gil_)?kernel\ndef (\w+)", path.read_text("utf-8"), re.MULTILINE):
                if not getattr(import_module(module), name).signatures:
                    yield f"{module}.{name}"


if __name__ == "__main__":
    main()
