"""What a decoded batch becomes in a shard."""

from itertools import pairwise

from headrace.kernels.crc32c import CRC_BYTES, HEADER_BYTES
from headrace.shards.tfrecord.encoder import ExampleEncoder
from tests.examples import parse_with_tensorflow


def stored_examples(batch):
    data, bounds = ExampleEncoder(batch.layout).encode(batch)
    return [data[start + HEADER_BYTES : end - CRC_BYTES].tobytes() for start, end in pairwise(bounds)]


def through_tensorflow(batch, folder):
    path = folder / "shard.tfrecord"
    path.write_bytes(ExampleEncoder(batch.layout).encode(batch).data.tobytes())
    return parse_with_tensorflow(path, batch.features)


def example(features):
    """By TensorFlow's own class, from a list of values for each key."""
    import tensorflow as tf

    kinds = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    lists = {
        name: tf.train.Feature(**{kinds[type(values[0])]: {"value": values}})
        for name, values in features.items()
    }
    return tf.train.Example(features={"feature": lists}).SerializeToString()
