import subprocess
import sys

import pytest

PRELUDE = """
import gc, os, sys, threading, time, weakref
import tensorflow as tf
from headrace.frameworks.tensorflow import generators

def prefetching(numbers):
    iterator = iter(generators.from_generator(numbers, tf.TensorSpec([], tf.int32)).prefetch(5))
    next(iterator)
    return iterator

def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
"""

DROPS_AN_ITERATOR_IN_A_CYCLE = """
def numbers():
    try:
        yield 0
        dropped.wait()
        kept = [[] for _ in range(10_000)]  # Enough to set off a collection, here.
        while True:
            yield len(kept)
    finally:
        closed.set()

dropped, closed = threading.Event(), threading.Event()
cycle = [prefetching(numbers)]
gc.collect()
cycle = [cycle.pop()]
cycle.append(cycle)
del cycle
dropped.set()
assert closed.wait(20)
assert soon(gc.isenabled)
"""

COLLECTS_OTHER_CYCLES_AND_FORKS = """
class Cycle:
    def __init__(self):
        self.itself = self

iterator = prefetching(lambda: (number for number in range(100)))
cycles = [weakref.ref(Cycle()) for _ in range(10_000)]
assert soon(lambda: cycles[0]() is None)
if not os.fork():
    os._exit(7 if gc.isenabled() else 0)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
"""

STARTS_WITHOUT_A_FULL_COLLECTION = """
for _ in range(2000):
    gc.collect(1)
iterator = prefetching(lambda: (number for number in range(100)))
generations = []
gc.callbacks.append(lambda _, collection: generations.append(collection["generation"]))
kept = [[] for _ in range(10_000)]
assert soon(lambda: generations)
assert max(generations) < 2
"""

OVERLAPS_TWO_PASSES = """
gc.set_threshold(800, 11, 12)
iterators = [prefetching(lambda: (number for number in range(100))) for _ in range(2)]
del iterators[0]
checks, is_due = threading.Semaphore(0), generators._is_due
generators._is_due = lambda generation: (generation == 0 and checks.release()) or is_due(generation)
for _ in range(generators._IDLE_CHECKS + 2):  # More than the collector makes after the last pass.
    assert checks.acquire(timeout=20)
assert not gc.isenabled()
del iterators[0]
assert soon(gc.isenabled)
assert gc.get_threshold() == (800, 11, 12)
"""

KEEPS_THE_COLLECTOR_OFF = """
gc.disable()
gc.callbacks.append(lambda *_: os._exit(1))
prefetching(lambda: (number for number in range(100)))
for thread in threading.enumerate():
    if thread.name == "headrace-gc":  # If one was started, it would turn collection on as it ends.
        thread.join()
gc.callbacks.clear()
assert not gc.isenabled()
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(DROPS_AN_ITERATOR_IN_A_CYCLE, id="an iterator dropped in a cycle is closed"),
        pytest.param(COLLECTS_OTHER_CYCLES_AND_FORKS, id="other cycles are collected, in a forked child too"),
        pytest.param(STARTS_WITHOUT_A_FULL_COLLECTION, id="a pass does not begin by walking every object"),
        pytest.param(OVERLAPS_TWO_PASSES, id="the last of two passes leaves the collector as it was"),
        pytest.param(KEEPS_THE_COLLECTOR_OFF, id="a collector that was off stays off"),
    ],
)
def test_garbage_collection_while_tensorflow_reads(program):
    command = [sys.executable, "-c", PRELUDE + program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
