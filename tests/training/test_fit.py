import csv
import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import headrace
from tests.needs import ROOT, public_data
from tests.servers.process import free_port
from tests.training.trips import trip

LEAVES_ITERATORS_OPEN = """
import json, sys
import headrace

config = json.loads(sys.argv[1])
waiting = iter(headrace.kafka_dataset(config, "fleet", stop=None, batch_size=599))
prefetching = iter(headrace.kafka_dataset(config, "fleet", batch_size=1, cache="memory"))
print(len(next(waiting)["id"]), len(next(prefetching)["id"]))
sys.exit(7)
"""

COLLECTS_AN_ITERATOR_ON_ITS_OWN_THREAD = """
import gc, sys, threading, weakref
import tensorflow as tf
from headrace.frameworks.tensorflow import generators

def numbers():
    yield 0
    dropped.wait()
    gc.collect()
    yield 1

gc.disable()
generators._CLOSE_SECONDS, dropped, collected = 1, threading.Event(), threading.Event()
cycle = [iter(generators.from_generator(numbers, tf.TensorSpec([], tf.int32)).prefetch(5))]
next(cycle[0])
watcher = weakref.ref(cycle[0], lambda _: collected.set())
cycle.append(cycle)
del cycle
dropped.set()
assert collected.wait(60)
sys.exit(7)
"""

FINALIZES_A_GENERATOR_LATE = """
import itertools, sys, threading
import tensorflow as tf
from headrace.frameworks.tensorflow import generators

state, called = tf.data.Dataset._GeneratorState, generators._called_after_close
quiet_periods, wait, finalize = threading.Semaphore(0), called.wait, state.iterator_completed
finalizing = threading.Event()

def counted_wait(seconds):
    finalizing.wait(10)
    if not (was_called := wait(seconds)):
        quiet_periods.release()
    return was_called

def late_finalize(*arguments):
    finalizing.set()
    for _ in range(3):  # A wait that ended at the first quiet period would leave this thread in Python.
        quiet_periods.acquire()
    print("finalized", flush=True)
    finalize(*arguments)

called.wait, state.iterator_completed = counted_wait, late_finalize
numbers = generators.from_generator(lambda: (n for n in itertools.count()), tf.TensorSpec([], tf.int64))
never_full = iter(numbers.filter(lambda number: number == 0).prefetch(5))
next(never_full)
sys.exit(7)
"""


def stacked(inputs):
    return keras.ops.stack([keras.ops.cast(inputs[name], "float32") for name in sorted(inputs)], 1)


@pytest.mark.parametrize("source", ["live", "stored"])
def test_named_inputs_under_xla(fleet, source):
    dataset = getattr(fleet, source)(features=["engine.*"], label="failure", batch_size=60)
    specs = dataset.element_spec[0]
    assert {"engine.rpm", "engine.oil", "engine.oil-present"} <= set(specs)
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name) for name, spec in specs.items()
    }
    keras.utils.set_random_seed(0)
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")(stacked(inputs)))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"], jit_compile=True)
    history = model.fit(dataset, validation_data=dataset, epochs=6, shuffle=False, verbose=0).history
    assert model.jit_compile
    assert model.optimizer.iterations == 6 * 9
    always_false = np.mean([not trip(id)["failure"] for id in range(600) if id % 10 != 9])
    assert history["val_accuracy"][-1] > always_false + 0.15


def test_on_apache_kafka_an_autoencoder_learns_car_sensors_live_and_from_shards(kafka_trips):
    folder = public_data("car-sensor")
    schema = json.loads((folder / "cardata-v1.avsc").read_text())
    kinds = {field["name"]: {"float": float, "int": int}[field["type"]] for field in schema["fields"]}
    with (folder / "car-sensor-data.csv").open() as file:
        # The columns are in the schema's order, after the time and the car.
        lines = list(csv.reader(file))[1:]
    readings = [
        {name: kind(text) for (name, kind), text in zip(kinds.items(), line[2:], strict=True)}
        for line in lines
    ]
    cars = kafka_trips
    cars.use_schema(schema, features=None)
    cars.send(range(len(readings)), readings.__getitem__).ingest()
    described = [each for _, each in sorted(headrace.statistics(cars.path).items())]
    mean, deviation = np.array([(each.mean, each.variance**0.5) for each in described], "float32").T

    for dataset in (cars.live(), cars.stored(shuffle=True, seed=0)):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(10, "tanh"), keras.layers.Dense(len(kinds))])
        model.compile(keras.optimizers.Adam(0.01), "mse", steps_per_execution=10)
        pairs = dataset.map(lambda batch: ((stacked(batch) - mean) / deviation,) * 2)
        losses = model.fit(pairs, epochs=3, shuffle=False, verbose=0).history["loss"]
        assert model.optimizer.iterations == 3 * 40
        assert losses[2] < losses[1] < losses[0]
        assert losses[2] < 0.5  # Guessing the mean would give 1.


def test_two_mirrored_workers_finish_an_epoch_with_no_overlap(fleet):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    command = [
        sys.executable,
        "-m",
        "tests.training.worker",
        json.dumps(fleet.config),
        fleet.topic,
        fleet.path,
    ]
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)
    ]
    workers = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TF_CONFIG": each}, stdout=subprocess.PIPE)
        for each in configs
    ]
    try:
        reports = [json.loads(worker.communicate(timeout=240)[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    kernels = [report.pop() for report in reports]
    assert kernels[0] == kernels[1]
    for first, second in zip(*reports, strict=True):
        assert first["ids"]
        assert second["ids"]
        assert sorted(first["ids"] + second["ids"]) == list(range(600))
        assert first["total"] == second["total"] == sum(range(600))


def test_a_program_exits_after_an_iterator_was_collected_on_its_own_thread():
    command = [sys.executable, "-c", COLLECTS_AN_ITERATOR_ON_ITS_OWN_THREAD]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 7


def test_a_program_waits_at_exit_for_tensorflow_to_finalize_a_generator():
    command = [sys.executable, "-c", FINALIZES_A_GENERATOR_LATE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (7, "finalized\n"), done.stderr


def test_a_program_exits_cleanly_with_iterators_open(fleet):
    command = [sys.executable, "-c", LEAVES_ITERATORS_OPEN, json.dumps(fleet.config)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (7, "599 1\n")
    assert "Traceback" not in done.stderr
    assert "Exception" not in done.stderr
