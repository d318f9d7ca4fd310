"""The loop that teams write by hand: decode each message, fill a `tf.train.Example`, write it."""

import base64
import io
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import fastavro
import msgspec
import tensorflow as tf
from google.protobuf import descriptor_pb2, message_factory

from benchmarks.peers.consume_only import batches
from benchmarks.peers.examples import compile_put
from benchmarks.peers.job import Job, serve
from benchmarks.workloads import array, mixed_fields, record

Fill = Callable[[Any, bytes], None]
"""Fills an Example's map of features from a message's value."""

_PREFIX_BYTES = 5
_MAGIC_BYTES = 4
_CONTAINER_START = fastavro.parse_schema(
    record(
        "Start",
        metadata={"type": "map", "values": "bytes"},
        sync={"type": "fixed", "name": "Sync", "size": 16},
        count="long",
        size="long",
    )
)


def avro(job: Job) -> Fill:
    schemas = {b"\0" + int(key).to_bytes(4): json.loads(text) for key, text in job.schemas.items()}
    put = compile_put(fastavro.schema.expand_schema(list(schemas.values())[-1]))
    if job.framing == "container":
        return lambda features, value: put(features, _only_record(value))
    # With no reader schema fastavro is quicker, and a field that an old version lacks reads as None.
    writers = {prefix: fastavro.parse_schema(schema) for prefix, schema in schemas.items()}

    def fill(features: Any, value: bytes) -> None:
        body = io.BytesIO(value)
        put(features, fastavro.schemaless_reader(body, writers[body.read(_PREFIX_BYTES)]))

    return fill


def _only_record(container: bytes) -> Any:
    """`fastavro.reader` would parse the schema again for every message. The block is not compressed."""
    body = io.BytesIO(container)
    body.seek(_MAGIC_BYTES)
    start = fastavro.schemaless_reader(body, _CONTAINER_START)
    return fastavro.schemaless_reader(body, _parsed(start["metadata"]["avro.schema"]))


@cache
def _parsed(text: bytes) -> Any:
    return fastavro.parse_schema(json.loads(text))


def protobuf(job: Job) -> Fill:
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(*job.schemas.values()))
    (parse,) = (each.FromString for each in message_factory.GetMessages([file]).values())
    puts = {name: compile_put(kind, name) for name, kind in mixed_fields(20).items()}

    def fill(features: Any, value: bytes) -> None:
        for field, content in parse(value[_PREFIX_BYTES + 1 :]).ListFields():
            puts[field.name](features, content)

    return fill


def json_values(job: Job) -> Fill:
    put = compile_put(_as_avro(json.loads(*job.schemas.values())))
    return lambda features, value: put(features, msgspec.json.decode(value[_PREFIX_BYTES:]))


def _as_avro(schema: Any) -> Any:
    """For the JSON Schemas of the workloads, in which only a key that may be null may be missing."""
    match schema["type"]:
        case [kind, "null"]:
            return ["null", _as_avro(schema | {"type": kind})]
        case "object":
            return record("Object", **{name: _as_avro(each) for name, each in schema["properties"].items()})
        case "array":
            return array(_as_avro(schema["items"]))
    return {"integer": "long", "number": "double"}.get(schema["type"], schema["type"])


def converter(job: Job) -> Callable[[bytes], bytes]:
    fill = {"avro": avro, "protobuf": protobuf, "json": json_values}[job.format](job)
    new_example = tf.train.Example

    def convert(value: bytes) -> bytes:
        example = new_example()
        fill(example.features.feature, value)
        return example.SerializeToString()

    return convert


def ingest(job: Job) -> int:
    convert = converter(job)
    Path(job.output).mkdir()
    with tf.io.TFRecordWriter(f"{job.output}/0.tfrecord") as writer:
        for messages in batches(job):
            for message in messages:
                writer.write(convert(message.value()))
    return job.messages


if __name__ == "__main__":
    serve(ingest)
