import gc
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count, islice

import keras
import pytest
import tensorflow as tf

import headrace
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.frameworks.tensorflow.fits import ResumableReader
from headrace.frameworks.tensorflow.kafka_dataset import resumable
from tests.needs import ROOT
from tests.training.trainer import After, Crash, Tally, train
from tests.training.trips import BAD, encode, ids, trip

EVERY_ID = list(range(600))


def crash_after(executions, dataset, folder, **options):
    with pytest.raises(Crash):
        train(dataset, folder, After(executions), **options)


def test_on_apache_kafka_a_killed_trainer_sees_each_record_once(kafka_trips, tmp_path):
    trips, folder = kafka_trips.send(range(600)), tmp_path / "run"
    command = [sys.executable, "-m", "tests.training.trainer", json.dumps(trips.config), trips.topic, folder]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    # It died after 15 batches, with more prefetched, and had last saved after 12.
    assert len(ids(trips.live(start=headrace.Position.load(folder)))) == 600 - 12 * 16

    dataset = trips.send(range(600, 700)).live(features="id", batch_size=16)
    model = train(dataset, folder, model=Tally(steps_per_execution=3))
    assert model.seen() == list(range(700))
    assert model.optimizer.iterations == 12 + 32
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_crashes_all_through_three_epochs(fleet, tmp_path, steps_per_execution):
    """An epoch is 7 batches, so some executions are short, and some crashes fall on an epoch's last."""
    model, dataset = Tally(steps_per_execution), fleet.live(features="id", batch_size=90)
    for executions in [2, 1, 4, 3, 1, 100, 100]:
        model.counts.assign(tf.zeros_like(model.counts))
        with suppress(Crash):
            train(dataset, tmp_path, After(executions), model=model, epochs=3)
    assert model.seen() == sorted(EVERY_ID * 3)
    assert train(dataset, tmp_path, epochs=4).seen() == sorted(EVERY_ID * 4)


def test_a_finished_run_goes_on_with_what_is_new(trips, tmp_path):
    train(trips.send(range(50)).live(features="id"), tmp_path, save_freq=1000)
    assert train(trips.live(features="id"), tmp_path).seen() == list(range(50))
    assert train(trips.send(range(50, 80)).live(features="id"), tmp_path).seen() == list(range(80))


def test_a_mapped_and_repeated_dataset_with_steps_per_epoch(fleet, tmp_path):
    dataset = fleet.live(features="id", batch_size=100)
    options = {"feed": dataset.map(dict).repeat().prefetch(20), "steps_per_epoch": 4, "epochs": 3}
    crash_after(10, dataset, tmp_path, save_freq=1000, **options)
    assert train(dataset, tmp_path, **options).seen() == sorted(EVERY_ID * 2)


def test_what_a_crashed_fit_still_prefetches_does_not_take_the_next_position(fleet, tmp_path, monkeypatch):
    """The crashed fit's iterator is held between two passes, and makes the next one during the second fit."""
    pass_numbers, read = count(1), ResumableReader.read
    is_held, may_repeat, has_repeated = threading.Event(), threading.Event(), threading.Event()

    def held_read(reader, fit_id):
        number = next(pass_numbers)
        try:
            yield from read(reader, fit_id)
        finally:
            if number == 3:
                has_repeated.set()
        if number == 2:
            is_held.set()
            may_repeat.wait(60)

    def crash_once_held():
        assert is_held.wait(60)
        raise Crash

    def repeat(*_):
        may_repeat.set()
        assert has_repeated.wait(60)

    monkeypatch.setattr(ResumableReader, "read", held_read)
    dataset = fleet.live(features="id", batch_size=100)
    options = {"feed": dataset.repeat().prefetch(40), "steps_per_epoch": 4, "epochs": 3}
    with pytest.raises(Crash) as keeps_the_iterator:
        train(dataset, tmp_path, After(10, crash_once_held), save_freq=1000, **options)
    interference = keras.callbacks.LambdaCallback(on_train_begin=repeat)
    assert train(dataset, tmp_path, interference, **options).seen() == sorted(EVERY_ID * 2)
    del keeps_the_iterator
    gc.collect()


def test_a_repeating_iterator_keeps_to_the_fit_that_it_began_in(fleet):
    dataset = fleet.live(features="id", batch_size=600)
    reader, repeated = resumable[dataset], dataset.repeat()
    starts = [reader.plan.topic_range.starts]
    next(of_no_fit := iter(repeated))
    reader.track(starts)
    next(of_first_fit := iter(repeated))

    second_fit = reader.track(starts)
    assert len(ids(islice(of_no_fit, 3))) == 1800
    with pytest.raises(tf.errors.OpError, match="a call of fit that has ended"):
        ids(islice(of_first_fit, 5))
    assert second_fit.cursors() is None
    assert len(ids(repeated.take(2))) == 1200
    assert second_fit.advance(2) == 2


@pytest.mark.parametrize(("repeats", "steps", "crash", "least"), [(True, 6, 7, 18), (False, 5, 6, 13)])
def test_a_resume_late_in_a_pass_does_not_shorten_later_epochs(fleet, tmp_path, repeats, steps, crash, least):
    dataset = fleet.live(features="id", batch_size=100)
    options = {"feed": dataset.repeat() if repeats else dataset, "steps_per_epoch": steps, "save_freq": 1000}
    crash_after(crash, dataset, tmp_path, epochs=2, **options)
    model = train(dataset, tmp_path, epochs=3 if repeats else 4, **options)
    assert model.optimizer.iterations >= least
    assert model.seen().count(0) == 3


def test_repeat_without_steps_per_epoch_is_refused_and_epochs_go_on_from_there(fleet, tmp_path):
    dataset = fleet.live(features="id", batch_size=200)
    with pytest.raises(headrace.HeadraceError, match="repeated dataset needs steps_per_epoch"):
        train(dataset, tmp_path, feed=dataset.repeat(3))
    assert train(dataset, tmp_path, epochs=3).seen() == sorted(EVERY_ID * 3)


def test_a_following_dataset_from_latest_misses_nothing_while_it_is_down(trips, tmp_path):
    options = {"start": "latest", "stop": None, "features": "id", "batch_size": 10}
    dataset = trips.send(range(20)).live(**options)
    trips.send(range(20, 60))
    crash_after(3, dataset, tmp_path)
    model = train(trips.send(range(60, 90)).live(**options), tmp_path, steps_per_epoch=4)
    assert model.seen() == list(range(20, 90))


def test_on_apache_kafka_a_partition_added_while_following_is_resumed_too(kafka_trips, tmp_path):
    trips = kafka_trips.send(range(3))
    dataset = trips.live(stop=None, features="id", batch_size=3)
    trips.broker.add_partitions(trips.topic, 4)
    trips.send_values([encode(trip(id)) for id in range(3, 9)], partition=3)
    crash_after(2, dataset, tmp_path)
    assert train(dataset, tmp_path, steps_per_epoch=1).seen() == list(range(9))


def resumed_after_every_batch(dataset, folder):
    model = Tally()
    for _ in range(100):
        with suppress(Crash):
            return train(dataset, folder, After(1), model=model).seen()
    raise AssertionError("it never gets to the end")


def test_positions_inside_containers_and_among_skipped_rows(trips, tmp_path):
    trips.settings["framing"] = "container"
    for first in range(0, 36, 9):
        trips.send_values([BAD, trips.container(map(trip, range(first, first + 9))), None], first % 2)
    dataset = trips.live(features="id", label="failure", batch_size=5)
    assert resumed_after_every_batch(dataset, tmp_path) == [id for id in range(36) if id % 10 != 9]


def test_positions_among_chunk_groups_that_interleave_and_repeat(trips, tmp_path):
    def send(*chunks):
        for header, value in chunks:
            trips.send_values([value], headers=[(HEADER, header)])

    first, second = (list(pieces(encode(trip(id)), f"group-{id}", 20)) for id in (103, 107))
    send(first[0], second[0])
    trips.send([0, 1, 3])
    send(*first[1:])
    trips.send([6])
    send(*first, *second[1:])
    trips.send([9])
    dataset = trips.live(features="id", batch_size=1)
    assert sorted(ids(dataset)) == resumed_after_every_batch(dataset, tmp_path) == [0, 1, 3, 6, 9, 103, 107]


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(gradient_accumulation_steps=2),
        # So large a scale overflows, and the first steps are skipped.
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**122),
    ],
    ids=["accumulation", "loss-scaling"],
)
def test_optimizers_that_do_not_update_on_every_step(fleet, tmp_path, optimizer):
    dataset = fleet.live(features="id", batch_size=64)
    crash_after(2, dataset, tmp_path, model=Tally(4, optimizer()))
    model = train(dataset, tmp_path, model=Tally(4, optimizer()))
    assert model.seen() == EVERY_ID
    assert 0 < model.optimizer.iterations < 10


def test_a_short_execution_counts_only_its_own_steps(fleet, tmp_path):
    dataset = fleet.live(features="id", batch_size=10)
    model = train(dataset, tmp_path, feed=dataset.take(6), model=Tally(4))
    assert sorted(model.seen() + ids(fleet.live(start=headrace.Position.load(tmp_path)))) == EVERY_ID


def test_a_dataset_that_cannot_be_tracked_is_refused(fleet, tmp_path):
    dataset = fleet.live(features="id")
    for wrong in (dataset.prefetch(1), fleet.live(cache="memory"), fleet.stored(), None, [1]):
        with pytest.raises(headrace.HeadraceError, match="the very dataset"):
            headrace.ResumeCallback(wrong, tmp_path)
    for feed in (dataset.rebatch(100), fleet.live(features="id")):
        with pytest.raises(headrace.HeadraceError, match="more steps than"):
            train(dataset, tmp_path / "run", feed=feed, save_freq=1000)


def test_validating_on_the_tracked_dataset_is_no_progress(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.kafka.reader._BATCH_MESSAGES", 16)  # So that validation leaves some unread.
    dataset, model = fleet.live(features="id", batch_size=10), Tally()
    model.test_step = lambda batch: {}
    options = {"model": model, "epochs": 2, "validation_data": dataset, "validation_steps": 1}
    crash_after(60 + 50, dataset, tmp_path, save_freq=10, **options)
    assert train(dataset, tmp_path, **options).seen() == sorted(EVERY_ID * 2)


UNTRACKED = {
    "filter": lambda data: data.map(dict).filter(lambda batch: batch["id"][0] > 0).prefetch(1),
    "shuffle": lambda data: data.shuffle(3),
    "skip": lambda data: data.skip(1),
    "shard": lambda data: data.shard(2, 0),
    "unbatch, batch": lambda data: data.unbatch().batch(300),
    "rebatch": lambda data: data.rebatch(300),
    "flat_map": lambda data: data.flat_map(tf.data.Dataset.from_tensors),
    "ignore_errors": lambda data: data.ignore_errors(),
    "cache": lambda data: data.cache(),
    "map(deterministic=False)": lambda data: data.map(dict, num_parallel_calls=2, deterministic=False),
    "take before repeat": lambda data: data.take(1).repeat(),
}
TRACKED = [
    lambda data: data,
    lambda data: data.map(dict, num_parallel_calls=2).repeat().take(9).prefetch(2),
    lambda data: data.with_options(tf.data.Options()).enumerate().map(lambda _, batch: batch),
    lambda data: tf.data.Dataset.zip(data, tf.data.Dataset.range(9).shuffle(9)).map(lambda batch, _: batch),
]


def test_whatever_drops_or_reorders_batches_on_the_way_to_fit_is_named(fleet, tmp_path, caplog):
    dataset, model = fleet.live(features="id", batch_size=200), Tally()
    for name, transform in [*UNTRACKED.items(), *((None, each) for each in TRACKED)]:
        caplog.clear()
        train(dataset, tmp_path, feed=transform(dataset), model=model, epochs=0)
        named = re.findall("ResumeCallback: fit gets the dataset through (.*), so", caplog.text)
        assert named == ([name] if name else [])


def test_a_filter_that_drops_nothing_still_trains_and_resumes(fleet, tmp_path, caplog):
    dataset = fleet.live(features="id", batch_size=200)
    feed = dataset.filter(lambda batch: True)
    crash_after(2, dataset, tmp_path, feed=feed)
    assert train(dataset, tmp_path, feed=feed).seen() == EVERY_ID
    assert "through filter" in caplog.text


def test_a_position_travels_as_text_and_fits_only_its_own_reader(fleet, trips, tmp_path):
    assert headrace.Position.load(tmp_path) is None
    crash_after(1, fleet.live(features="id", batch_size=100, shard=(0, 2)), tmp_path)
    text = headrace.Position.load(tmp_path).to_json()
    position = headrace.Position.from_json(text)
    assert len(ids(fleet.live(start=position, shard=(0, 2)))) == 300
    with pytest.raises(headrace.HeadraceError, match=r"belongs to shard=\(0, 2\)"):
        fleet.live(start=position)
    with pytest.raises(headrace.HeadraceError, match="is in topic 'fleet'"):
        trips.live(start=position)
    remade = headrace.Position.from_json(json.dumps(json.loads(text) | {"topic_id": "other"}))
    with pytest.raises(headrace.HeadraceError, match="deleted and made again"):
        fleet.live(start=remade, shard=(0, 2))
    for wrong, message in [(text[:-9], "not a position"), (headrace.snapshot(fleet.path), "'snapshot', not")]:
        with pytest.raises(headrace.HeadraceError, match=message):
            headrace.Position.from_json(wrong)
