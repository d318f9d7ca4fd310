"""JAX starts threads, after which a fork is unsafe. So it runs in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from tests.docs import examples
from tests.training.trips import array, record

TRAINER = """
import json, sys
import headrace, jax, jax.numpy as jnp

def loss(weights, features, labels):
    return jnp.mean((features["x"] @ weights[:2] + weights[2] - labels) ** 2)

step = jax.jit(lambda weights, *batch: weights - 0.3 * jax.grad(loss)(weights, *batch))
path, config, topic = json.loads(sys.argv[1])
options = {"label": "y", "batch_size": 20}
stored = headrace.read_shards(path, shuffle=True, **options)
for batches in stored, headrace.read_kafka(config, topic, **options):
    weights = jnp.zeros(3)
    for epoch in range(3):
        for features, labels in batches:
            weights = step(weights, features, labels)
    print(weights.tolist())
"""


def output_of(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, text=True)


def point(id):
    first, second = id % 7 / 3 - 1, id % 11 / 5 - 1
    return {"x": [first, second], "y": None if id % 9 == 0 else 2 * first - 3 * second + 0.5}


def test_a_model_learns_the_rule_behind_the_records_from_either_reader(trips):
    trips.settings["features"] = {"overrides": {"x": {"shape": [2]}}}
    trips.use_schema(record("Point", x=array("float"), y=["null", "float"]))
    trips.send(range(400), point).ingest()
    printed = output_of(TRAINER, json.dumps([str(trips.path), trips.config, trips.topic]))
    assert list(map(json.loads, printed.splitlines())) == [pytest.approx([2, -3, 0.5], abs=0.01)] * 2


def test_the_manuals_example(project):
    example, output = (examples("docs/pytorch.md", language)[-1] for language in ("python", "output"))
    assert output_of(f"import headrace\n{example}") == output
