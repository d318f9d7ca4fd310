"""Batches.to_tensorflow: its epochs and its errors. test_same_tensors.py compares its values."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice

import keras
import pytest
import tensorflow as tf

import headrace
from headrace.readers.position import PositionTracker
from tests.servers.process import wait_until


def id_batches(batches):
    return [list(map(int, batch["id"])) for batch in batches]


@pytest.fixture
def stored(trips):
    trips.send(range(100))
    trips.ingest()
    return trips


def test_each_pass_is_the_next_epoch_of_the_same_order_as_in_numpy(stored):
    options = {"shuffle": True, "seed": 3, "batch_size": 16, "features": "id"}
    dataset, batches = stored.batches(**options).to_tensorflow(), stored.batches(**options)
    epochs = [id_batches(dataset) for _ in range(3)]
    assert epochs == [id_batches(batches) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]


def test_it_goes_on_from_a_loaded_state_and_then_refuses_to_give_a_stale_one(stored):
    options = {"shuffle": True, "batch_size": 16, "features": "id"}
    batches, resumed = stored.batches(**options), stored.batches(**options)
    loop = iter(batches)
    next(loop)
    resumed.load_state_dict(batches.state_dict())
    dataset = resumed.to_tensorflow()
    assert id_batches(dataset) == id_batches(loop)
    assert id_batches(dataset) == id_batches(batches)
    with pytest.raises(headrace.HeadraceError, match=r"state_dict: tf\.data reads ahead"):
        resumed.state_dict()
    assert id_batches(resumed) == id_batches(batches)
    assert resumed.state_dict() == batches.state_dict()


def test_keras_trains_on_every_batch_of_every_epoch(stored):
    dataset = stored.batches(features="engine.rpm", label="failure", batch_size=16).to_tensorflow()
    rpm = keras.Input([], name="engine.rpm")
    model = keras.Model({"engine.rpm": rpm}, keras.layers.Dense(1, "sigmoid")(rpm[:, None]))
    model.compile("sgd", "binary_crossentropy")
    model.fit(dataset, epochs=3, shuffle=False, verbose=0)
    assert (len(dataset), int(model.optimizer.iterations)) == (6, 18)


def test_a_topic_gives_the_tensors_of_kafka_dataset(trips):
    trips.send(range(100))
    dataset = headrace.read_kafka(trips.config, trips.topic, batch_size=16).to_tensorflow()
    twin = trips.live(batch_size=16)
    assert dataset.element_spec == twin.element_spec
    assert id_batches(dataset) == id_batches(dataset) == id_batches(twin)


def test_each_pass_over_a_stream_starts_where_the_reader_is_and_keeps_no_offsets(trips, monkeypatch):
    trackers, append = set(), PositionTracker.append
    monkeypatch.setattr(
        PositionTracker, "append", lambda self, span: trackers.add(self) or append(self, span)
    )
    batches = headrace.read_kafka(trips.send(range(0, 90, 3)).config, trips.topic, stop=None, batch_size=10)
    assert id_batches(islice(batches, 1)) == [list(range(0, 30, 3))]
    dataset, rest = batches.to_tensorflow(), [list(range(30, 60, 3)), list(range(60, 90, 3))]
    assert id_batches(dataset.take(2)) == rest
    trackers.clear()
    loop = iter(dataset)
    assert id_batches(islice(loop, 2)) == rest
    wait_until(lambda: trackers and not any(each._spans for each in trackers), "the offsets to be dropped")


def test_a_damaged_shard_fails_the_pass_and_is_named(stored):
    dataset = stored.batches().to_tensorflow()
    shard = max(stored.path.rglob("*.tfrecord"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(tf.errors.OpError, match=shard.name):
        list(dataset)


@pytest.mark.parametrize("read", [headrace.kafka_dataset, headrace.read_kafka])
def test_take_ends_although_the_stream_has_gone_quiet(trips, read):
    dataset = read(trips.send(range(0, 60, 3)).config, trips.topic, stop=None, batch_size=10)
    dataset = dataset.to_tensorflow() if read is headrace.read_kafka else dataset
    hung = False
    with ThreadPoolExecutor(1) as pool:  # A test's time-out cannot interrupt TensorFlow.
        taken = pool.submit(lambda: [len(id_batches(dataset.take(2))) for _ in range(5)])
        while not wait([taken], timeout=60).done:
            trips.send(range(0, 30, 3))
            hung = True
    assert not hung and taken.result() == [2] * 5
