from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet, Level
from headrace.frameworks.tensorflow.packing import Packer, unpack
from headrace.frameworks.tensorflow.tensors import TYPES
from tests.training.trips import listed

pytestmark = pytest.mark.kernels

OUTER, INNER, PAIR = Level("outer", "outer"), Level("inner", "inner"), Level("pair", "pair", size=2)
PLACES = {"scalar": (), "list": (OUTER,), "nested": (OUTER, INNER), "pair": (PAIR,)}
LAYOUT = Layout(
    FeatureSet(
        Feature(f"{place}.{dtype}", f"{place}.{dtype}", dtype, levels)
        for place, levels in PLACES.items()
        for dtype in DType
    )
)


def random_batch(random, rows):
    splits = {OUTER: np.cumsum([0, *random.integers(3, size=rows)]), PAIR: np.arange(rows + 1) * 2}
    splits[INNER] = np.cumsum([0, *random.integers(3, size=splits[OUTER][-1])])
    columns = {}
    for feature in LAYOUT.features:
        values = random.integers(-2, 3, splits[feature.levels[-1]][-1] if feature.levels else rows)
        if feature.dtype == DType.BYTES:
            values = np.array([b"\xff\0\0"[:size] for size in values], object)
        columns[feature.name] = Column(values, tuple(splits[level] for level in feature.levels))
    return Batch.from_columns(LAYOUT, rows, columns)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    bounds=st.lists(st.integers(0, 12), min_size=2, max_size=4).map(sorted),
    names=st.none() | st.lists(st.sampled_from(LAYOUT.features.names), unique=True, max_size=5),
)
def test_any_rows_of_any_features_arrive_unchanged(seed, bounds, names):
    batch, packer = random_batch(np.random.default_rng(seed), bounds[-1]), Packer(LAYOUT, names)
    for strings, (first, end) in zip(packer.pack(batch, np.array(bounds)), pairwise(bounds), strict=True):
        tensors = unpack(packer, tf.constant(strings))
        assert {name: listed(tensor) for name, tensor in tensors.items()} == {
            name: batch[name].to_list()[first:end]
            for name in (batch.features.names if names is None else names)
        }


def test_a_graph_knows_every_type_and_shape():
    packer = Packer(LAYOUT)
    traced = tf.function(lambda strings: unpack(packer, strings), autograph=False)
    tensors = traced.get_concrete_function(tf.TensorSpec(None, tf.string)).structured_outputs
    shapes = {"scalar": [None], "list": [None, None], "nested": [None, None, None], "pair": [None, 2]}
    for feature in LAYOUT.features:
        assert tensors[feature.name].dtype == TYPES[feature.dtype]
        assert tensors[feature.name].shape.as_list() == shapes[feature.name.partition(".")[0]]
