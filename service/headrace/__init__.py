"""Headrace turns Kafka topics into TensorFlow training data.

The names in `__all__` are public, and nothing else is. Each is imported on first use, so that importing the
package is quick and TensorFlow loads only when it is needed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace import chunked
    from headrace.decode.avro.compiled import CompiledSchema, decode_avro_init
    from headrace.errors import HeadraceError
    from headrace.shards.tfrecord.record_reader import RecordReader
    from headrace.training.decode_avro import decode_avro
    from headrace.training.kafka_dataset import kafka_dataset
    from headrace.training.parsing import feature_spec
    from headrace.training.position import Position
    from headrace.training.record_input import RecordInput
    from headrace.training.resume import ResumeCallback
    from headrace.training.shard_dataset import shard_dataset
    from headrace.training.snapshot import snapshot
    from headrace.training.statistics import statistics

_MODULES = {
    "CompiledSchema": "decode.avro.compiled",
    "HeadraceError": "errors",
    "Position": "training.position",
    "RecordInput": "training.record_input",
    "RecordReader": "shards.tfrecord.record_reader",
    "ResumeCallback": "training.resume",
    "decode_avro": "training.decode_avro",
    "decode_avro_init": "decode.avro.compiled",
    "feature_spec": "training.parsing",
    "kafka_dataset": "training.kafka_dataset",
    "shard_dataset": "training.shard_dataset",
    "snapshot": "training.snapshot",
    "statistics": "training.statistics",
}

__all__ = [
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
    "shard_dataset",
    "snapshot",
    "statistics",
]


def __getattr__(name: str) -> Any:
    if name == "chunked":
        return import_module("headrace.chunked")
    if name not in _MODULES:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    try:
        return getattr(import_module(f"headrace.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "keras"):
            raise
        raise ImportError(
            f"headrace.{name} needs TensorFlow: install Headrace's `tensorflow` extra"
        ) from None


def __dir__() -> list[str]:
    return __all__
