"""Compatibility with TensorFlow, in both directions."""

import subprocess
import sys

import pytest
from google.protobuf import text_format

from headrace import chunked
from tests.chunked import tensorflow_merger
from tests.chunked.samples import ManyFields, StringNode, random_message
from tests.needs import missing, public_data

SAMPLES = {
    "bf-split-tree": "StringNode",
    "df-split-tree": "StringNode",
    "many-field": "ManyFields",
    "saved_model": "SavedModel",
    "split-large-constant": "GraphDef",
    "split-large-nodes": "GraphDef",
    "split-lots-nodes": "GraphDef",
    "split-standard": "SavedModel",
}


@pytest.fixture(scope="module")
def types():
    from tensorflow.core.example.example_pb2 import Example
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return {kind.DESCRIPTOR.name: kind for kind in (Example, GraphDef, SavedModel, StringNode, ManyFields)}


def expected(name, types):
    text = public_data(f"proto-splitter/{name.removeprefix('bf-').removeprefix('df-')}.pbtxt").read_text()
    return text_format.Parse(text, types[SAMPLES[name]]())


def merged_by_tensorflow(kind, paths):
    run = subprocess.run(
        [sys.executable, tensorflow_merger.__file__, kind.DESCRIPTOR.name, *paths], check=False
    )
    if run.returncode == tensorflow_merger.NO_MERGER:
        missing("this build of TensorFlow does not export its Merger")
    assert run.returncode == 0
    return [kind.FromString(path.with_suffix(".merged").read_bytes()) for path in paths]


def test_every_sample_is_listed():
    assert {path.stem for path in public_data("proto-splitter").glob("*.cpb")} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_merges_to_its_text(name, types):
    path, kind = public_data(f"proto-splitter/{name}.cpb"), types[SAMPLES[name]]
    assert chunked.read(path.with_suffix(""), kind()) == expected(name, types)
    assert chunked.read_from_bytes(path.read_bytes(), kind()) == expected(name, types)


@pytest.mark.parametrize("type_name", ["Example", "GraphDef", "SavedModel"])
def test_merger_accepts_random_messages(type_name, types, tmp_path):
    messages = [random_message(types[type_name], seed, depth=5) for seed in range(40)]
    written = {
        chunked.write(tmp_path / f"{index}-{size}", message, max_size=size): message
        for index, message in enumerate(messages)
        for size in (16, 400)
    }
    split = {path: message for path, message in written.items() if path.suffix == ".cpb"}
    assert len(split) > 20
    assert merged_by_tensorflow(types[type_name], split) == list(split.values())


def test_merger_accepts_a_real_model(types, tmp_path):
    model = expected("saved_model", types)
    paths = [chunked.write(tmp_path / str(size), model, max_size=size) for size in (100, 5000, 100_000)]
    assert merged_by_tensorflow(type(model), paths) == [model] * 3


def test_merger_accepts_several_groups(types, tmp_path):
    example = types["Example"]()
    example.features.feature["image"].bytes_list.value.extend([b"i" * 3_000_000, b"j"])
    example.features.feature["audio"].float_list.value.extend(range(500_000))
    path = chunked.write(tmp_path / "example", example, max_size=200_000)
    assert merged_by_tensorflow(type(example), [path]) == [example]
