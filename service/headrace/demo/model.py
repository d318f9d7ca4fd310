"""A small classifier that learns from the demo's shards which engines are failing."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras

from headrace.frameworks.tensorflow.shard_dataset import shard_dataset

EPOCHS = 3

# Each input's typical size, which brings them all near 1.
_SCALES = {"speed_kph": 70, "engine.rpm": 2300, "engine.coolant_celsius": 90, "engine.oil_kpa": 280}
_MASK = "engine.oil_kpa-present"


class Score(NamedTuple):
    losses: list[float]
    accuracy: float
    """On vehicles that the model has not seen."""


def train(dataset: Path) -> Score:
    keras.utils.set_random_seed(0)
    read = partial(shard_dataset, dataset, features=[*_SCALES, _MASK], label="failing")
    model = _build_model()
    training = read(split="train", shuffle=True, seed=0, batch_size=128)
    history = model.fit(training, epochs=EPOCHS, shuffle=False, verbose=0).history
    _, accuracy = model.evaluate(read(split="eval"), verbose=0)
    return Score(history["loss"], accuracy)


def _build_model() -> keras.Model:
    inputs = {name: keras.Input((), name=name) for name in _SCALES}
    inputs[_MASK] = keras.Input((), name=_MASK, dtype="bool")
    columns = [inputs[name] / scale for name, scale in _SCALES.items()]
    row = keras.ops.stack([*columns, keras.ops.cast(inputs[_MASK], "float32")], axis=1)
    hidden = keras.layers.Dense(16, activation="relu")(keras.layers.BatchNormalization(momentum=0.9)(row))
    model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model
