"""Predicts clicks. Run `python train.py keras` or `python train.py torch` in this folder."""

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import headrace

DATASET, LAST_DAY = "dataset/ctr", "2025-03-09"
EPOCHS, WIDTH, HIDDEN, LEARNING_RATE = 5, 8, 32, 0.01

# A list numbers its words from 1, and keeps 0 for all others. A number is so many hash buckets.
encode: dict[str, Any] = {
    "ad": headrace.vocabulary(DATASET, "ad"),
    "recent": headrace.vocabulary(DATASET, "recent"),
    "customers.interest": headrace.vocabulary(DATASET, "customers.interest"),
    "hour": range(24),
    "site": 100,
}
sizes = {name: each if isinstance(each, int) else len(each) + 1 for name, each in encode.items()}
choice: dict[str, Any] = {
    "features": list(encode),
    "encode": encode,
    "label": "clicks",
    "weight": "sample-weight",
}
training = headrace.read_shards(DATASET, between=(None, LAST_DAY), shuffle=True, seed=0, **choice)
last_day = headrace.read_shards(DATASET, between=(LAST_DAY, None), **choice)

Predict = Callable[[dict[str, Any]], Any]
"""From a batch of NumPy arrays to each row's chance of a click."""


def train_keras() -> Predict:
    import keras

    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input((3,) if name == "recent" else (), dtype="int64", name=name) for name in sizes}
    spread = keras.initializers.RandomNormal(stddev=1)  # Keras's default is slower to learn pairs of words.
    vectors = [keras.layers.Embedding(sizes[name], WIDTH, spread)(inputs[name]) for name in sizes]
    row = keras.layers.Concatenate()([keras.layers.Flatten()(each) for each in vectors])
    hidden = keras.layers.Dense(HIDDEN, "relu")(row)
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(LEARNING_RATE), "binary_crossentropy")
    model.fit(training.to_tensorflow(), epochs=EPOCHS, shuffle=False, verbose=0)
    return lambda batch: model.predict_on_batch(batch)[:, 0]


def train_torch() -> Predict:
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)  # More threads only slow down so small a model.
    tables = nn.ModuleList(nn.Embedding(size, WIDTH) for size in sizes.values())
    head = nn.Sequential(nn.LazyLinear(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def logits(batch: dict[str, Any]) -> Any:
        vectors = [table(torch.as_tensor(batch[name])) for name, table in zip(sizes, tables, strict=True)]
        return head(torch.cat([each.flatten(1) for each in vectors], dim=1))[:, 0]

    optimizer = torch.optim.Adam([*tables.parameters(), *head.parameters()], LEARNING_RATE)
    loader = torch.utils.data.DataLoader(training.to_torch(), batch_size=None)
    for _ in range(EPOCHS):
        for features, labels, weights in loader:
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(logits(features), labels.float(), weights)
            loss.backward()
            optimizer.step()
    return lambda batch: logits(batch).sigmoid().detach().numpy()


def evaluate(predict: Predict) -> None:
    batches: list[Any] = list(last_day)
    parts = [(predict(features), labels, weights) for features, labels, weights in batches]
    chances, labels, weights = map(np.concatenate, zip(*parts, strict=True))

    def log_loss(chance: Any) -> Any:
        return np.average(-np.log(np.where(labels, chance, 1 - chance)), weights=weights)

    rate, expected = np.average(labels, weights=weights), np.average(chances, weights=weights)
    print(f"Click rate on the last day: {rate:.1%}. The model expects {expected:.1%}.")
    print(f"Log loss: {log_loss(chances):.3f}. Always guessing the click rate gives {log_loss(rate):.3f}.")


def serve(predict: Predict) -> None:
    decode = headrace.message_decoder("headrace.yaml", "ctr", features=list(encode), encode=encode)
    request = {
        "request": "new",
        "shown_at": "2025-03-10T20:00:00Z",
        "user": 7,
        "site": "site-3",
        "recent": [],
    }
    customer = {"id": 7, "changed_at": "2025-03-01T00:00:00Z", "interest": "travel"}
    ads = ["travel-1", "garden-1"]
    values = [json.dumps(request | {"ad": ad}).encode() for ad in ads]
    batch = decode(values, lookups={"customers": [json.dumps(customer).encode()] * len(ads)})
    for ad, chance in zip(ads, predict(batch), strict=True):
        print(f"Chance that a customer who likes travel clicks on {ad}: {chance:.1%}")


if __name__ == "__main__":
    trainers = {"keras": train_keras, "torch": train_torch}
    if len(sys.argv) != 2 or sys.argv[1] not in trainers:
        sys.exit(__doc__)
    trained = trainers[sys.argv[1]]()
    evaluate(trained)
    serve(trained)
