"""`encode` and `weight` in tf.data and Keras."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.errors import ConfigError
from tests.readers.encoded import CHOICE, ENCODE, OPTIONS, expected_trips, weighted_rows
from tests.shards.writing import both_formats
from tests.training.trainer import train
from tests.training.trips import ids


@both_formats
def test_shards_give_the_numbers(fleet):
    dataset = fleet.stored(**OPTIONS, shuffle=True)
    assert len(dataset) == 10
    assert {dataset.element_spec[0][name].dtype for name in ENCODE} == {tf.int64}
    assert (
        weighted_rows(dataset) == weighted_rows(fleet.batches(**OPTIONS).to_tensorflow()) == expected_trips()
    )


def test_kafka_gives_the_numbers_and_each_encode_has_its_own_cache(fleet, tmp_path):
    assert weighted_rows(fleet.live(**OPTIONS)) == expected_trips()
    for encode in ENCODE, ENCODE | {"car": ["car1", "car3", "nowhere"]}, ENCODE:
        assert weighted_rows(fleet.live(**CHOICE, encode=encode, cache=tmp_path)) == expected_trips(encode)


@pytest.mark.parametrize("weight", ["engine.oil", "failure", "gear-present"])
def test_tensorflows_own_ops_give_the_same_weights(fleet, weight):
    options = {"features": "id", "label": "jd", "weight": weight}
    assert weighted_rows(fleet.stored(**options)) == weighted_rows(fleet.batches(**options))


def test_a_large_vocabulary_stays_out_of_the_graph(fleet):
    dataset = fleet.stored(features="id", encode={"id": range(10**6)})
    assert sorted(ids(dataset)) == list(range(1, 601))
    assert len(dataset._as_serialized_graph().numpy()) < 10**5


def test_fit_takes_the_weights(fleet):
    car = keras.Input((), dtype="int64", name="car")
    model = keras.Model({"car": car}, keras.layers.Embedding(4, 1, embeddings_initializer="zeros")(car))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    dataset = fleet.stored(features="car", label="id", weight="engine.rpm", encode={"car": 4}, batch_size=600)
    (loss,) = model.fit(dataset, verbose=0, shuffle=False).history["loss"]
    assert loss == pytest.approx(np.mean([row["id"] * row["weight"] for row in expected_trips()]), rel=1e-5)


def test_an_iterator_checkpoint_is_for_one_encode(fleet, tmp_path):
    def iterator(**changes):
        return iter(fleet.stored(**OPTIONS | changes, shuffle=True, seed=1))

    first = iterator()
    next(first)
    path = tf.train.Checkpoint(batches=first).save(str(tmp_path / "state"))
    tf.train.Checkpoint(batches=(same := iterator())).restore(path)
    assert weighted_rows(same) == weighted_rows(first)
    tf.train.Checkpoint(batches=(other := iterator(encode=ENCODE | {"gear": 6}))).restore(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is for .*gear\W+=5.* has .*gear\W+=6"):
        list(other)  # The few batches that were prefetched come first.


def test_a_resume_checkpoint_is_for_one_encode(fleet, tmp_path):
    def dataset(**options):
        return fleet.live(features="id", batch_size=300, **options)

    assert train(dataset(encode={"id": range(600)}), tmp_path / "a").seen() == list(range(1, 601))
    assert train(dataset(encode={"id": range(600)}), tmp_path / "a").seen() == list(range(1, 601))
    with pytest.raises(ConfigError, match=r"checkpoint in .* is for encode\['id'\]='600 words"):
        train(dataset(), tmp_path / "a")
    assert not ids(dataset(encode={"id": range(700)}, start=headrace.Position.load(tmp_path / "a")))
    train(dataset(), tmp_path / "b")
    saved = json.loads((tmp_path / "b" / "checkpoint.json").read_text())
    assert saved.keys() == {"kind", "version", "weights", "position", "epoch"}
