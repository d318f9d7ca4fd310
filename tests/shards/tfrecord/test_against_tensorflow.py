import random
from itertools import islice

import pytest

from headrace.frameworks.tensorflow.record_input import RecordInput
from headrace.shards.tfrecord.record_reader import RecordReader
from tests.needs import public_data

tf = pytest.importorskip("tensorflow")

each_compression = pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])


def written_by_tensorflow(folder, compression):
    chance = random.Random(1)
    names = [str(folder / f"part-{index}") for index in range(5)]
    for name, count in zip(names, (3, 0, 40, 1, 25), strict=True):
        with tf.io.TFRecordWriter(name, compression) as writer:
            for _ in range(count):
                writer.write(chance.randbytes(chance.choice([0, 2, 300, 70_000])) + b"\0" * (count % 2))
    return names


def tfx_files():
    return sorted(map(str, public_data("tfx-tfrecord").glob("**/*.gz")))


class TensorFlowReader:
    """TensorFlow's reader ops, behind RecordReader's methods."""

    def __init__(self, names, compression):
        with tf.Graph().as_default():
            waiting = tf.compat.v1.FIFOQueue(len(names), tf.string, shapes=())
            reader = {"reader_handle": tf.raw_ops.TFRecordReaderV2(compression_type=compression)}
            both = {**reader, "queue_handle": waiting.queue_ref}
            self.most = tf.compat.v1.placeholder(tf.int64, ())
            self.one = tf.raw_ops.ReaderReadV2(**both)
            self.many = tf.raw_ops.ReaderReadUpToV2(**both, num_records=self.most)
            self.produced = tf.raw_ops.ReaderNumRecordsProducedV2(**reader)
            self.completed = tf.raw_ops.ReaderNumWorkUnitsCompletedV2(**reader)
            self.resetting = tf.raw_ops.ReaderResetV2(**reader)
            self.run = tf.compat.v1.Session().run
            self.run(waiting.enqueue_many([names]))
            self.run(waiting.close())

    def read(self):
        key, value = self.run(self.one)
        return key.decode(), value

    def read_up_to(self, most):
        keys, values = self.run(self.many, {self.most: most})
        return [key.decode() for key in keys], list(values)

    def reset(self):
        self.run(self.resetting)

    def num_records_produced(self):
        return self.run(self.produced)

    def num_work_units_completed(self):
        return self.run(self.completed)


def outcome(reader, verb, *arguments):
    try:
        result = getattr(reader, verb)(*arguments)
    except (EOFError, tf.errors.OutOfRangeError):
        result = "end"
    return result, reader.num_records_produced(), reader.num_work_units_completed()


def assert_readers_agree(names, compression, calls):
    """One reader runs on, and another is rebuilt from its saved state before every call."""
    theirs, ours = TensorFlowReader(names, compression), RecordReader(names, compression_type=compression)
    state, expected = ours.serialize_state(), [None]
    while expected[0] != "end":
        call = next(calls)
        restored = RecordReader(names, compression_type=compression)
        restored.restore_state(state)
        expected = outcome(theirs, *call)
        assert outcome(ours, *call) == expected
        assert outcome(restored, *call) == expected
        state = restored.serialize_state()


def random_calls(seed, calls):
    chance = random.Random(seed)
    while True:
        yield chance.choice(calls)


@each_compression
@pytest.mark.parametrize("seed", range(3))
def test_record_reader_matches_the_reader_ops(tmp_path, compression, seed):
    calls = [("read",), *(("read_up_to", most) for most in (0, 1, 2, 3, 11))] * 4 + [("reset",)]
    assert_readers_agree(written_by_tensorflow(tmp_path, compression), compression, random_calls(seed, calls))


def test_record_reader_matches_on_tfx_files():
    assert_readers_agree(tfx_files(), "GZIP", random_calls(0, [("read",), ("read_up_to", 1500)]))


def assert_inputs_agree(names, compression):
    size = len(list(tf.data.TFRecordDataset(names, compression).batch(10**6).get_single_element().numpy()))
    options = {"batch_size": size, "file_buffer_size": 20, "compression_type": compression}
    ours = RecordInput(",".join(names), **options)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        theirs = tf.raw_ops.RecordInput(file_pattern=",".join(names), **options)
        for _ in range(2):
            assert sorted(next(ours)) == sorted(session.run(theirs))


@each_compression
def test_record_input_has_the_epochs_of_the_op(tmp_path, compression):
    names = written_by_tensorflow(tmp_path, compression)
    assert_inputs_agree([*names, names[0]], compression)


def test_record_input_matches_on_tfx_files():
    assert_inputs_agree(tfx_files(), "GZIP")


def test_the_dataset_gives_the_same_batches_each_time(tmp_path):
    batches = RecordInput(written_by_tensorflow(tmp_path, ""), batch_size=30)
    dataset = batches.as_dataset()
    expected = list(islice(batches, 4))
    assert dataset.element_spec == tf.TensorSpec([30], tf.string)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    for _ in range(2):
        assert [list(batch) for batch in dataset.take(4).as_numpy_iterator()] == expected
