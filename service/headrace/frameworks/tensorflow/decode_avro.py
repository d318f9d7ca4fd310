"""Avro bodies to tensors, eagerly or in a graph."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from headrace.decode.avro.compiled import CompiledSchema, Schema, decode_avro_init, schema_text
from headrace.errors import ConfigError, HeadraceError
from headrace.features.batch import Batch
from headrace.features.feature import Feature, FeatureSet
from headrace.frameworks.tensorflow.packing import Packer, unpack
from headrace.frameworks.tensorflow.tensors import TYPES, Tensor, Tensors
from headrace.text import counted

_compile = lru_cache(maxsize=64)(decode_avro_init)


def decode_avro(
    input: Tensor, schema: CompiledSchema | Schema | Tensor, dtype: Sequence[Any] | None = None
) -> Tensors | list[Tensor]:
    """Decode Avro messages into tensors, eagerly or in a graph.

    Args:
        input: A string tensor of any rank. Each element is one Avro body, with no framing.
        schema: A `CompiledSchema` from `decode_avro_init`, or a schema as JSON text, in parsed form or in a
            string tensor. A schema is compiled once and remembered.
        dtype: A TensorFlow type for each field, or for each field and each mask, to get a list in place of
            a dict. It is required if the schema is a tensor whose value is known only at run time.

    Returns:
        `{name: tensor}`, or with `dtype` a list in field order. Each tensor's leading dimensions are those
        of `input`.

    Raises:
        HeadraceError: The schema is wrong, or `dtype` does not match it.
        tf.errors.InvalidArgumentError: A message is bad. The text gives its index.
    """
    bodies = tf.convert_to_tensor(input, tf.string)
    types = None if dtype is None else [tf.as_dtype(each) for each in tf.nest.flatten(dtype)]
    if tf.is_tensor(schema):
        text = tf.convert_to_tensor(schema) if isinstance(schema, tf.Variable) else schema
        if (schema := tf.get_static_value(text)) is None:
            return _decode_with_runtime_schema(bodies, text, types)
        schema = np.asarray(schema, object).item()
    compiled = schema if isinstance(schema, CompiledSchema) else _compile(schema_text(schema))
    features = compiled._layout.features
    names = (
        features.names
        if types is None
        else [feature.name for feature in _features_for_types(features, types)]
    )
    packer = Packer(compiled._layout, names)
    (strings,) = _call(lambda values: [packer.pack(_decode(compiled, values))[0]], [bodies], [tf.string])
    tensors = {name: _with_shape_of(bodies, flat) for name, flat in unpack(packer, strings).items()}
    return tensors if types is None else list(tensors.values())


def _decode_with_runtime_schema(bodies: Tensor, text: Tensor, types: list[Any] | None) -> list[Tensor]:
    if types is None:
        raise ConfigError("a schema that is known only at run time needs `dtype`, a type for each field")

    def columns(values: Any, schema: Any) -> list[Any]:
        compiled = _compile(schema_text(np.asarray(schema, object).item()))
        features = _features_for_types(compiled._layout.features, types)
        if arrays := [feature.name for feature in features if feature.levels]:
            raise ConfigError(f"{arrays[0]} is an array, which needs a schema that is known when tracing")
        batch = _decode(compiled, values)
        return [batch[feature.name].values for feature in features]

    return [_with_shape_of(bodies, flat) for flat in _call(columns, [bodies, text], types)]


def _features_for_types(features: FeatureSet, types: list[Any]) -> list[Feature]:
    """The features that `dtype` lists: every field, or every field and every mask."""
    fields = [feature for feature in features if not feature.is_mask]
    listed = list(features) if len(types) == len(features) else fields
    if len(types) != len(listed):
        raise ConfigError(f"dtype has {counted(len(types), 'type')}, for {counted(len(fields), 'field')}")
    for feature, given in zip(listed, types, strict=True):
        if given != TYPES[feature.dtype]:
            raise ConfigError(f"dtype gives {given.name} for {feature.name}, a {TYPES[feature.dtype].name}")
    return listed


def _decode(compiled: CompiledSchema, values: Any) -> Batch:
    bodies = np.asarray(values, object)
    batch, faults = compiled._decode(bodies.ravel().tolist())
    if faults:
        first = min(faults)
        index = ", ".join(map(str, np.unravel_index(first, bodies.shape))) or "0"
        raise HeadraceError(f"bad message at index {index}: {faults[first]}")
    return batch


def _call(function: Callable[..., list[Any]], inputs: list[Tensor], types: list[Any]) -> list[Tensor]:
    """Call Python from the graph. An op raises any error, since a Python exception would log a traceback."""

    def guarded(*values: Any) -> list[Any]:
        try:
            return [b"", *function(*values)]
        except HeadraceError as error:
            return [str(error).encode(), *(np.empty(0, each.as_numpy_dtype) for each in types)]

    problem, *outputs = tf.numpy_function(guarded, inputs, [tf.string, *types], stateful=False)
    is_good = tf.equal(tf.reshape(problem, []), b"")
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_good, data=[problem])]):
        return [tf.identity(output) for output in outputs]


def _with_shape_of(bodies: Tensor, flat: Tensor) -> Tensor:
    """Turn a tensor with one row for each body into one with the bodies' own dimensions."""
    if not isinstance(flat, tf.RaggedTensor):
        return tf.ensure_shape(tf.reshape(flat, tf.shape(bodies)), bodies.shape)
    if bodies.shape.rank is None:
        raise ConfigError("a schema with arrays needs input of a known rank; use tf.ensure_shape")
    if bodies.shape.rank == 0:
        return flat.values
    rows = bodies.shape.num_elements()
    splits = tf.ensure_shape(flat.row_splits, [None if rows is None else rows + 1])
    nested = tf.RaggedTensor.from_row_splits(flat.values, splits, validate=False)
    shape = tf.shape(bodies, tf.int64)
    for axis in range(bodies.shape.rank - 1, 0, -1):
        length = shape[axis] if bodies.shape[axis] is None else bodies.shape[axis]
        outer = bodies.shape[:axis].num_elements()
        outer = tf.reduce_prod(shape[:axis]) if outer is None else outer
        nested = tf.RaggedTensor.from_uniform_row_length(nested, length, outer, validate=False)
    return nested
