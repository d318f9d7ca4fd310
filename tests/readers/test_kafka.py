"""read_kafka: its batches, its saved state and its cache. tests/training compares it with kafka_dataset."""

import json
import multiprocessing
import pickle
import shutil
import signal
import subprocess
import sys
from itertools import chain, islice

import numpy as np
import pytest

import headrace
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.demo.broker import EmbeddedBroker
from headrace.kafka.reader import RangeReader
from headrace.readers.live import read_pass
from tests.training.trips import BAD, TRIP, Trips, by_id, encode, id_batches, ids, rows, trip

EVERY_ID = list(range(600))

RESUMER = """
import json, sys
sys.modules["tensorflow"] = sys.modules["torch"] = None
import headrace
config, topic, options, state = json.load(sys.stdin)
batches = headrace.read_kafka(config, topic, **options)
batches.load_state_dict(state)
print(json.dumps([[{k: v.tolist() for k, v in batch.items()} for batch in batches] for epoch in range(2)]))
"""

WAITER = """
import json, signal, sys
import headrace
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
batches = headrace.read_kafka(json.loads(sys.argv[1]), "fleet", stop=None, batch_size=600)
try:
    for batch in batches:
        print("waiting", flush=True)
finally:
    print(json.dumps(batches.state_dict()))
"""

KILLED_FILLER = """
import json, os, sys
import headrace
from headrace.readers.live.cache_folder import CacheFolder
CacheFolder.publish = lambda *_: os.kill(os.getpid(), 9)
list(headrace.read_kafka(json.loads(sys.argv[1]), "fleet", cache=sys.argv[2]))
"""


def read(trips, **options):
    return headrace.read_kafka(trips.config, trips.topic, **options)


def saved(batches):
    return json.loads(json.dumps(batches.state_dict()))


def restored(batches, state):
    batches.load_state_dict(state)
    return batches


@pytest.fixture(params=[None, "memory", "folder"])
def cache(request, tmp_path):
    return tmp_path / "cache" if request.param == "folder" else request.param


@pytest.fixture
def awkward(trips):
    """Containers, bad messages, tombstones, null labels, and a chunk group that spans other messages."""
    trips.settings["framing"] = "container"
    first, *others = pieces(trips.container(map(trip, range(100, 107))), "group", 300)
    trips.send_values([first[1]], headers=[(HEADER, first[0])])
    for start in range(0, 27, 9):
        trips.send_values([BAD, trips.container(map(trip, range(start, start + 9))), None], start % 2)
    for header, value in others:
        trips.send_values([value], headers=[(HEADER, header)])
    return trips


def test_the_batches_hold_what_was_sent(fleet):
    batches = list(read(fleet, features=["id", "tyres", "stops.waits"], label="gear", batch_size=64))
    features, label = batches[0]
    assert [len(label) for _, label in batches] == [64] * 6 + [16]
    assert (features["tyres"].shape, features["tyres"].dtype, label.dtype) == ((64, 2), np.float32, object)
    assert by_id(batches) == [
        {
            "id": each["id"],
            "tyres": each["tyres"] or [0, 0],
            "stops.waits": [[wait or 0 for wait in stop["waits"]] for stop in each["stops"]],
            "label": each["gear"].encode(),
        }
        for each in map(trip, EVERY_ID)
        if each["gear"]
    ]


@pytest.mark.parametrize("options", [{}, {"split": "eval", "features": ["id", "stops.*", "engine.oil"]}])
def test_the_rows_are_those_of_the_shards(fleet, cache, options):
    batches, expected = read(fleet, cache=cache, batch_size=50, **options), by_id(fleet.batches(**options))
    first_epoch = rows(batches)
    assert sorted(first_epoch, key=lambda row: row["id"]) == expected
    assert rows(batches) == first_epoch


def test_a_fault_in_a_feature_that_is_not_asked_for_still_makes_the_message_bad(trips):
    trips.send([0, 1]).send([2], make=lambda id: trip(id) | {"tyres": [1, 2, 3]})
    assert sorted(ids(read(trips, features="id"))) == [0, 1]


def test_a_state_after_any_batch_resumes_at_the_next(awkward, cache):
    options = {"features": "id", "label": "failure", "batch_size": 5}
    batches = read(awkward, cache=cache, **options)
    epoch = id_batches(read(awkward, **options))
    assert sorted(chain(*epoch)) == [id for id in [*range(27), *range(100, 107)] if id % 10 != 9]
    filling, filled = ([saved(batches) for _ in batches] for _ in range(2))
    awkward.send_values([awkward.container([trip(200)])])
    for taken, states in enumerate(zip(filling, filled, strict=True), 1):
        assert id_batches(restored(batches, states[0])) == epoch[taken:]
        fresh = read(awkward, cache=cache if taken % 2 else None, **options)
        assert id_batches(restored(fresh, states[1])) == epoch[taken:]
    assert id_batches(fresh) == epoch
    assert id_batches(restored(fresh, saved(batches))) == epoch


def test_a_resumed_pass_can_be_saved_again(awkward, cache):
    batches, found = read(awkward, features="id", batch_size=6, cache=cache), []
    epoch, state = ids(batches), saved(batches)
    while taken := ids(islice(restored(batches, state), 1)):
        found, state = found + taken, saved(batches)
    assert found == epoch


def test_resuming_fetches_nothing_from_before_the_state(fleet, monkeypatch):
    batches = read(fleet, features="id", batch_size=150)
    first = ids(islice(batches, 3))
    fetched, poll = [], RangeReader.poll
    monkeypatch.setattr(RangeReader, "poll", lambda reader: fetched.append(poll(reader)) or fetched[-1])
    rest = ids(restored(read(fleet, features="id", batch_size=150), saved(batches)))
    assert sorted(first + rest) == EVERY_ID
    assert sum(len(each) for each in fetched if each) == 150


def test_another_process_resumes_though_the_topic_and_its_schema_have_grown(trips, registry):
    def send(ids, *names):
        schema = TRIP | {"fields": [{"name": name, "type": "long"} for name in names]}
        prefix = b"\0" + registry.register(f"{trips.topic}-value", json.dumps(schema), "AVRO").to_bytes(4)
        trips.send_values([prefix + encode(dict.fromkeys(names, id), schema) for id in ids])

    trips.settings.clear()
    trips.config["schema_registry"] = registry.properties
    send(range(5), "id")
    batches = read(trips, batch_size=2)
    next(iter(batches))
    send(range(5, 9), "id", "added")
    given = json.dumps([trips.config, trips.topic, {"batch_size": 2}, batches.state_dict()])
    rest, epoch = json.loads(subprocess.check_output([sys.executable, "-c", RESUMER], input=given.encode()))
    assert rest == [{"id": [2, 3]}, {"id": [4]}]
    assert epoch == [{"id": [0, 1]}, *rest]


def test_a_state_holds_no_records_and_no_secrets(trips, registry):
    registry.require_basic("someone", "hunter2")
    trips.config["schema_registry"] = registry.properties
    trips.config["kafka"]["sasl.password"] = "hunter2"
    batches = read(trips.send(range(9)), batch_size=2)
    assert next(iter(batches))["car"].tolist() == [b"car0", b"car1"]
    state = batches.state_dict()
    assert state == saved(batches)
    assert not any(word in json.dumps(state) for word in ("hunter2", "car0", "car1", "car2"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 7}, "batch_size=256, and this reader has 7"),
        ({"features": "id"}, "features=None"),
        ({"label": "failure"}, "label=None"),
        ({"split": "eval"}, "split=None"),
        ({"shard": (0, 2)}, "shard=None"),
        ({"stop": None}, "stop='end'"),
        ({"start": {0: 5}}, "start='earliest'"),
    ],
)
def test_a_state_for_other_options_is_refused(fleet, options, named):
    with pytest.raises(headrace.HeadraceError, match=f"the state is for {named}"):
        restored(read(fleet, **options), saved(read(fleet)))


def test_a_state_for_another_topic_cluster_config_or_reader_is_refused(fleet, trips, tmp_path):
    state = saved(read(trips))
    with pytest.raises(headrace.HeadraceError, match=f"is for topic='{trips.topic}'"):
        restored(read(fleet), state)
    with EmbeddedBroker() as other, pytest.raises(headrace.HeadraceError, match="another cluster"):
        restored(read(Trips(other, trips.topic, tmp_path)), state)
    with pytest.raises(headrace.HeadraceError, match="'state of read_shards', not"):
        restored(read(fleet), saved(fleet.batches()))
    with pytest.raises(headrace.HeadraceError, match="not a state of read_kafka"):
        restored(read(trips), state | {"position": {"row": 5}})
    trips.settings["features"] = {"exclude": "car"}
    with pytest.raises(headrace.HeadraceError, match=rf"topics\.{trips.topic}\.features="):
        restored(read(trips), state)


def test_the_remedy_for_a_bad_message_keeps_the_state_usable(trips):
    trips.send_values([encode(trip(0)), encode(trip(1)), BAD, encode(trip(2))])
    trips.settings["on_error"] = "stop"
    batches, found = read(trips, batch_size=1), []
    with pytest.raises(headrace.HeadraceError, match=r"offset 2.*on_error: skip"):
        found.extend(int(batch["id"][0]) for batch in batches)
    trips.settings["on_error"] = "skip"
    assert found + ids(restored(read(trips, batch_size=1), saved(batches))) == [0, 1, 2]


def test_after_a_break_a_bounded_range_starts_again_and_a_stream_goes_on(fleet):
    bounded, stream = (read(fleet, features="id", batch_size=100, stop=stop) for stop in ("end", None))
    first = ids(islice(bounded, 2))
    assert ids(bounded)[:200] == first
    found = ids(islice(stream, 2)) + ids(islice(stream, 1))
    resumed = restored(read(fleet, features="id", batch_size=100, stop=None), saved(stream))
    assert sorted(found + ids(islice(resumed, 3))) == EVERY_ID


def test_a_stream_from_latest_misses_nothing_while_it_is_down(trips):
    options = {"start": "latest", "stop": None, "batch_size": 5}
    state = saved(read(trips.send(range(5)), **options))
    resumed = restored(read(trips.send(range(5, 10)), **options), state)
    assert sorted(ids(islice(resumed, 1))) == [5, 6, 7, 8, 9]


def test_a_copy_goes_on_from_the_same_position(fleet, cache):
    batches = read(fleet, features="id", batch_size=100, cache=cache)
    epoch = ids(batches)
    loop = iter(batches)
    next(loop)
    copy = pickle.loads(pickle.dumps(batches))
    assert saved(copy) == saved(batches)
    assert ids(copy) == epoch
    assert ids(pickle.loads(pickle.dumps(restored(copy, saved(batches))))) == epoch[100:]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_reads_with_connections_of_its_own(trips, registry, monkeypatch):
    trips.config["schema_registry"], trips.settings["framing"] = registry.properties, "confluent"
    prefix = b"\0" + registry.register(f"{trips.topic}-value", json.dumps(TRIP), "AVRO").to_bytes(4)
    trips.send_values([prefix + encode(trip(id)) for id in range(5)])
    batches = read(trips)
    assert ids(batches) == ids(batches) == [0, 1, 2, 3, 4]
    requests, context = len(registry.requests), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(sum(ids(batches))))
    child.start()
    child.join()
    assert child.exitcode == 10
    assert len(registry.requests) > requests


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 7), (signal.SIGINT, -signal.SIGINT)])
def test_signals_are_handled_while_a_quiet_topic_is_waited_for(fleet, sent, code):
    command = [sys.executable, "-c", WAITER, json.dumps(fleet.config)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(sent)
            assert json.loads(process.communicate(timeout=60)[0])["position"]["row"] == 600
        finally:
            process.kill()
    assert process.returncode == code


def test_a_filled_cache_needs_no_broker_and_repeats_the_skips(trips, tmp_path, monkeypatch, caplog):
    trips.send(range(20)).send_values([BAD])
    in_memory, on_disk = read(trips, cache="memory"), read(trips, cache=tmp_path / "cache")
    epoch = rows(in_memory)
    assert rows(on_disk) == epoch
    caplog.clear()
    second_run = read(trips, cache=tmp_path / "cache", batch_size=3)
    monkeypatch.delattr(read_pass.ReadPass, "read")
    assert rows(second_run) == rows(in_memory) == epoch
    assert "bad message (truncated): 1" in caplog.text


def test_whatever_changes_the_rows_gets_an_entry_of_its_own(fleet, tmp_path):
    choices = [{}, {"features": "id"}, {"features": "jd"}, {"split": "eval"}, {"label": "gear"}]
    for options in [*choices, {"shard": (0, 2)}, {"stop": {0: 9}}]:
        assert rows(read(fleet, cache=tmp_path, **options)) == rows(read(fleet, **options))
    assert len(list(tmp_path.iterdir())) == 7


def test_a_failed_pass_does_not_fill_the_cache(trips, cache):
    trips.send(range(9)).send_values([BAD])
    trips.settings["on_error"] = "stop"
    batches = read(trips, cache=cache, batch_size=1)
    for _ in range(2):
        with pytest.raises(headrace.HeadraceError, match="offset 3"):
            ids(batches)


def test_a_killed_filler_leaves_no_entry_and_its_files_are_removed(fleet, tmp_path):
    command = [sys.executable, "-c", KILLED_FILLER, json.dumps(fleet.config), tmp_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == [".filling"]
    assert sorted(ids(read(fleet, cache=tmp_path))) == EVERY_ID
    assert [path.suffix for path in tmp_path.iterdir()] == [""]


def test_a_damaged_cache_is_an_error_until_it_is_deleted(fleet, tmp_path):
    batches = read(fleet, cache=tmp_path / "cache")
    epoch = rows(batches)
    (data,) = tmp_path.glob("cache/*/batches.data")
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(headrace.HeadraceError, match="damaged, so delete it"):
        rows(batches)
    shutil.rmtree(tmp_path / "cache")
    assert rows(batches) == epoch


def test_a_signal_handler_can_save_the_state_at_any_line(fleet):
    batches, states = read(fleet, batch_size=200), []

    def save(frame, event, argument):
        if "/readers/" in frame.f_code.co_filename:
            states.append(json.dumps(batches.state_dict()))
        return save

    sys.settrace(save)  # Like a handler, it runs on this thread, between any two lines.
    try:
        expected = [batch["id"].tolist() for batch in batches if batches.state_dict()]
    finally:
        sys.settrace(None)
    rests = []
    for state in dict.fromkeys(states):
        batches.load_state_dict(json.loads(state))
        rests.append(id_batches(batches))
    assert rests == [expected[taken:] for taken in range(4)]
