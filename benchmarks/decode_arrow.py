"""From a list of messages to an Arrow record batch: Headrace, pyruhvro for Avro, and ptars for Protobuf."""

import base64
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import ptars
import pyarrow as pa
import pyarrow.compute as pc
import pyruhvro
from google.protobuf import descriptor_pb2, message_factory

import headrace
from benchmarks.ingest_protobuf import protobuf
from benchmarks.measure import Sample, alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import Workload, car_sensor, embedding, nested, nullable
from headrace.config import Limits, TopicConfig
from headrace.decode.format import Bodies, SchemaSource
from headrace.decode.protobuf.format import ProtobufFormat
from headrace.features.arrow import ArrowConverter
from headrace.features.batch import Layout

BATCH = 1024
BATCHES = 9
PASSES = 200
HEADRACE = "Headrace"
MEAN_GOAL = 1.5

Decode = Callable[[list[bytes]], pa.RecordBatch]


def _avro(workload: Workload) -> dict[str, Decode]:
    (text,) = workload.schemas
    compiled = headrace.decode_avro_init(text)
    return {
        HEADRACE: lambda batch: compiled.decode(batch, columns=False).to_arrow(),
        "pyruhvro": lambda batch: pyruhvro.deserialize_array(batch, text),
        "Headrace, with NumPy columns too": lambda batch: compiled.decode(batch).to_arrow(),
    }


def _protobuf(workload: Workload) -> dict[str, Decode]:
    """Headrace has no public call for bare Protobuf, so these are the steps that the service takes."""
    (text,) = workload.schemas
    reader = ProtobufFormat(TopicConfig(format="protobuf")).infer(SchemaSource(text), None)
    decoder = reader.decoder(Layout(reader.features), Limits(), inferred=False)
    plans, converter = [decoder.compile(None)], ArrowConverter(reader.features, workload.name)
    file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(text))
    (message,) = (each.DESCRIPTOR for each in message_factory.GetMessages([file]).values())
    return {
        HEADRACE: lambda batch: converter.convert(decoder.decode(Bodies.join(batch), plans).batch),
        "ptars": ptars.HandlerPool([message.file]).get_for_message(message).list_to_record_batch,
    }


def _leaves(array: Any) -> list[list[Any]]:
    """The values of each field, and the lengths of the lists around it, however records are nested."""
    if pa.types.is_struct(array.type):
        return [leaf for field in array.flatten() for leaf in _leaves(field)]
    if pa.types.is_list(array.type):
        return [[pc.list_value_length(array).to_pylist(), leaf] for leaf in _leaves(array.flatten())]
    return [array.to_pylist()]


def _time(decode: Decode, batches: list[list[bytes]]) -> Sample:
    return timed(lambda: sum(len(decode(batch)) for batch in batches))


def run(stage: Stage, scale: float, rounds: int) -> None:
    ratios = {}
    for workload in (car_sensor(), nullable(), nested(), embedding(), protobuf()):
        decoders = {"avro": _avro, "protobuf": _protobuf}[workload.format](workload)
        batches = [workload.bodies[index * BATCH : (index + 1) * BATCH] for index in range(BATCHES)]
        ours, *others = (_leaves(decode(batches[0]).to_struct_array()) for decode in decoders.values())
        assert all(each == ours for each in others), workload.name
        batches *= max(1, int(PASSES * scale))
        results = alternate({name: partial(_time, each, batches) for name, each in decoders.items()}, rounds)
        print_results(f"Decoding to Arrow: {workload.name}", results)
        ratios[workload.name] = ratio(results, *list(decoders)[:2])
    print_goal("the lowest ratio", min(ratios.values()), 1)
    print_goal("the geometric mean of the ratios", statistics.geometric_mean(ratios.values()), MEAN_GOAL)
