"""Headrace turns Kafka topics into training data.

The names in `__all__` are public, and nothing else is. Each is imported on first use, so that importing the
package is quick and a framework loads only when it is needed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace import errors

if TYPE_CHECKING:
    from headrace import chunked
    from headrace.batches import Batches, read_kafka, read_shards
    from headrace.decode.avro.compiled import CompiledSchema, decode_avro_init
    from headrace.errors import HeadraceError
    from headrace.frameworks.keras import ResumeCallback
    from headrace.frameworks.tensorflow.decode_avro import decode_avro
    from headrace.frameworks.tensorflow.kafka_dataset import kafka_dataset
    from headrace.frameworks.tensorflow.parsing import feature_spec
    from headrace.frameworks.tensorflow.record_input import RecordInput
    from headrace.frameworks.tensorflow.shard_dataset import shard_dataset
    from headrace.readers.position import Position
    from headrace.readers.stored.query import snapshot
    from headrace.readers.stored.statistics import statistics
    from headrace.readers.stored.vocabulary import vocabulary
    from headrace.serving import message_decoder
    from headrace.shards.tfrecord.record_reader import RecordReader

_MODULES = {
    "Batches": "batches",
    "CompiledSchema": "decode.avro.compiled",
    "HeadraceError": "errors",
    "Position": "readers.position",
    "RecordInput": "frameworks.tensorflow.record_input",
    "RecordReader": "shards.tfrecord.record_reader",
    "ResumeCallback": "frameworks.keras",
    "decode_avro": "frameworks.tensorflow.decode_avro",
    "decode_avro_init": "decode.avro.compiled",
    "feature_spec": "frameworks.tensorflow.parsing",
    "kafka_dataset": "frameworks.tensorflow.kafka_dataset",
    "message_decoder": "serving",
    "read_kafka": "batches",
    "read_shards": "batches",
    "shard_dataset": "frameworks.tensorflow.shard_dataset",
    "snapshot": "readers.stored.query",
    "statistics": "readers.stored.statistics",
    "vocabulary": "readers.stored.vocabulary",
}

__all__ = [
    "Batches",
    "CompiledSchema",
    "HeadraceError",
    "Position",
    "RecordInput",
    "RecordReader",
    "ResumeCallback",
    "chunked",
    "decode_avro",
    "decode_avro_init",
    "feature_spec",
    "kafka_dataset",
    "message_decoder",
    "read_kafka",
    "read_shards",
    "shard_dataset",
    "snapshot",
    "statistics",
    "vocabulary",
]


def __getattr__(name: str) -> Any:
    if name == "chunked":
        return import_module("headrace.chunked")
    if name not in _MODULES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    with errors.needing_framework(f"headrace.{name}"):
        return getattr(import_module(f"headrace.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
