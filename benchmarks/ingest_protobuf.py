"""Kafka to shards for Protobuf, on the rows of the nullable workload."""

import base64

from google.protobuf import descriptor_pb2, message_factory

from benchmarks.contest import PYTHON_LOOP
from benchmarks.ingest import compare
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, mixed_fields, mixed_rows

_PROTOBUF_TYPES = {"long": "int64", "int": "int32", "boolean": "bool"}


def protobuf() -> Workload:
    fields = mixed_fields(20)
    file = descriptor_pb2.FileDescriptorProto(name="event.proto")
    event = file.message_type.add(name="Event")
    for number, (name, kind) in enumerate(fields.items(), 1):
        field_type = f"TYPE_{_PROTOBUF_TYPES.get(kind, kind).upper()}"
        event.field.add(name=name, number=number, type=field_type, label="LABEL_OPTIONAL")
    message_class = message_factory.GetMessages([file])["Event"]
    bodies = [message_class(**row).SerializeToString() for row in mixed_rows(fields)]
    schema = base64.b64encode(file.SerializeToString()).decode()
    return Workload("protobuf", [schema], bodies, 2_000_000, "protobuf")


def run(stage: Stage, scale: float, rounds: int) -> None:
    compare(stage, protobuf(), scale, rounds, {PYTHON_LOOP: 8})
