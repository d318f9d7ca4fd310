"""What a dataset pins, and what may change while it is new and after."""

import json
import shutil
from dataclasses import replace

import pytest

from headrace.errors import ConfigError, HeadraceError
from headrace.features.feature import DType, Feature, FeatureSet, Level, LogicalType, ReaderSchema
from headrace.shards.dataset import Dataset
from headrace.shards.log.versions import History
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.shards.faults import Stepped
from tests.shards.writing import (
    FACTS,
    HALVES,
    ID,
    READER,
    SPEED,
    TOPIC,
    decoded,
    fill,
    globbed_ids,
    open_writer,
    pinned_writer,
    write,
)

pytestmark = pytest.mark.usefixtures("no_fsync")

GEAR = Feature("gear", "gear", DType.INT32, default=3)
LOAD = Feature("load", "load", DType.FLOAT32, default=0.0)
WHEELS = (Level("wheels", "wheels"),)
WEAR = Feature("wheels.wear", "wheels.wear", DType.FLOAT32, WHEELS, default=[])


def schema(*features, inferred=False):
    return ReaderSchema("avro", " ".join(each.name for each in features), inferred, FeatureSet(features))


def pin(path, reader, start_offsets=dict, **settings):
    writer = open_writer(path, **settings)
    writer.pin(reader, start_offsets)
    return writer


def features_files(path):
    return {each.name: each.read_bytes() for each in (path / TOPIC).glob("_features/*")}


def racing(path, rival, file):
    """A store on which the rival acts just before the first try at creating this file."""
    rivals = [rival]

    def around(name, arguments, perform):
        if name == "create" and arguments[0].startswith(file) and rivals:
            rivals.pop()()
        return perform()

    return Stepped(LocalStore(path / TOPIC), around)


@pytest.fixture
def begun(tmp_path):
    write(pinned_writer(tmp_path), decoded(range(3)))
    return tmp_path


def test_an_addition_makes_a_version_and_an_old_replica_writes_on(begun, caplog):
    before = features_files(begun)
    (new,) = write(pin(begun, schema(ID, SPEED, GEAR)), decoded(range(3, 6)))
    assert not caplog.text
    (old,) = write(pinned_writer(begun), decoded(range(6, 9)))
    assert "has newer features" in caplog.text
    assert (new.features_version, old.features_version) == (1, 0)
    assert before.items() < features_files(begun).items()
    dataset = Dataset(begun / TOPIC)
    assert [shard.features_version for shard in dataset.shards()] == [0, 1, 0]
    assert dataset.features["gear"].default == 3


def test_a_new_version_costs_as_many_reads_however_many_came_before(begun):
    reads, counts, features = [], [], [ID, SPEED]

    def around(name, arguments, perform):
        if name == "read" and arguments[0].startswith("_features"):
            reads.append(arguments[0])
        return perform()

    store = Stepped(LocalStore(begun / TOPIC), around)
    writer, view = pinned_writer(begun, store=store), Dataset(store)
    for number in range(8):
        reads.clear()
        features.append(replace(GEAR, name=f"gear{number}", source=f"gear{number}"))
        writer.pin(schema(*features), dict)
        view = view.later()
        assert view.features == FeatureSet(features)
        counts.append(len(reads))
    assert counts[0] == counts[-1] > 0


def test_a_later_read_finds_the_units_that_were_recorded_since(begun):
    pin(begun, schema(ID, SPEED, GEAR))
    earlier = History.read(store := LocalStore(begun / TOPIC))
    (begun / TOPIC / "_features/00000-times.json").write_text('{"logical_types": {"id": "date"}}')
    assert History.read(store, earlier).versions[0].logical_types == {"id": LogicalType.DATE}


@pytest.mark.parametrize("additions", [[], [LOAD]])
def test_a_later_read_keeps_nothing_of_a_dataset_that_was_replaced(additions, begun):
    pin(begun, schema(ID, SPEED, GEAR))
    earlier = History.read(store := LocalStore(begun / TOPIC))
    shutil.rmtree(begun / TOPIC)
    write(pinned_writer(begun), decoded(range(3)))
    pin(begun, schema(ID, SPEED, *additions))
    assert History.read(store, earlier) == History.read(store)


def test_an_addition_keeps_its_first_default(begun):
    pin(begun, schema(ID, SPEED, GEAR))
    pin(begun, schema(ID, SPEED, replace(GEAR, default=5), LOAD))
    assert Dataset(begun / TOPIC).features["gear"].default == 3


def test_restarts_and_undone_edits_add_no_version(begun, caplog):
    edited = replace(READER, text="with a comment")
    assert [pin(begun, each).version.number for each in (READER, edited, edited, READER)] == [0, 1, 1, 0]
    assert not caplog.text


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([ID, WEAR], "'speed', which is now missing"),
        (
            [ID, replace(SPEED, dtype=DType.FLOAT64), WEAR],
            "'speed' is float32 in the dataset and would become",
        ),
        ([ID, replace(SPEED, levels=(Level("speed", "speed", size=2),)), WEAR], r"'speed' .* float32\[2\]"),
        ([ID, SPEED, WEAR, replace(GEAR, default=None)], "'gear' is new, and has no default"),
        ([ID, SPEED, WEAR, replace(GEAR, levels=WHEELS)], "'gear' would be added inside the array 'wheels'"),
    ],
)
def test_other_changes_are_refused_by_name(features, message, begun):
    pin(begun, schema(ID, SPEED, WEAR))
    before = features_files(begun)
    for attempt in (open_writer(begun).check, lambda reader: pin(begun, reader)):
        with pytest.raises(ConfigError, match=message):
            attempt(schema(*features))
    assert features_files(begun) == before


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"splits": None}, "splits"),
        ({"splits": HALVES | {"by": "kafka-key"}}, "splits"),
        ({"splits": HALVES | {"fractions": {"a": 0.6, "b": 0.4}}}, "splits"),
        ({"splits": HALVES | {"fractions": {"a": 0.5, "c": 0.5}}}, "splits"),
        ({"folders": "day"}, "folders"),
        ({"output": {"compression": "gzip"}}, "output.compression"),
    ],
)
def test_the_layout_may_change_only_while_the_dataset_is_new(change, key, tmp_path):
    pinned_writer(tmp_path, **{"splits": HALVES} | change).log(0).recover(FACTS)
    write(pinned_writer(tmp_path, splits=HALVES), decoded(range(3)))
    with pytest.raises(ConfigError, match=f"^{key} is .* cannot become"):
        pinned_writer(tmp_path, **{"splits": HALVES} | change)
    assert verify(LocalStore(tmp_path / TOPIC)).problems == []


def test_the_order_of_the_fractions_is_no_change(tmp_path):
    write(pinned_writer(tmp_path, splits=HALVES), decoded(range(3)))
    assert pinned_writer(tmp_path, splits=HALVES | {"fractions": {"b": 0.5, "a": 0.5}}).version.number == 0


def test_a_split_that_cannot_work_is_not_pinned(tmp_path):
    with pytest.raises(ConfigError, match="cannot identify an entity"):
        pinned_writer(tmp_path, splits=HALVES | {"by": "speed"})
    assert list(tmp_path.iterdir()) == []


def test_a_new_dataset_takes_any_schema_and_stops_the_writer_of_the_last(tmp_path):
    first = pin(tmp_path, schema(ID, replace(SPEED, dtype=DType.BYTES), GEAR))
    first.log(0).recover(FACTS)
    write(pinned_writer(tmp_path), decoded(range(3)))
    assert Dataset(tmp_path / TOPIC).features == READER.features
    with pytest.raises(HeadraceError, match="started afresh by a writer with other settings"):
        first.log(0).recover(FACTS)


def test_start_is_resolved_once_for_each_setting_and_only_while_new(tmp_path):
    def start_of(partition, latest, **settings):
        writer = pin(tmp_path, READER, lambda: {0: latest}, **settings)
        return writer.log(partition).recover(replace(FACTS, earliest_offset=2)).next_offset

    assert start_of(0, 50, start="latest") == 50
    assert start_of(0, 60, start="latest") == 50
    assert start_of(0, 60, start="latest", folders="day") == 50
    assert start_of(1, 60, start="latest", folders="day") == 2, "a partition added later"
    assert start_of(0, 40, start="2026-01-01") == 40
    assert start_of(0, 60) == 2
    write(pinned_writer(tmp_path), decoded(range(2, 5)))
    assert start_of(0, 60, start="latest") == 5
    assert Dataset(tmp_path / TOPIC).partitions[0].first_offset == 2
    assert verify(LocalStore(tmp_path / TOPIC)).problems == []


def test_the_loser_of_a_race_to_infer_adopts_the_winners_schema(tmp_path):
    theirs = schema(ID, SPEED, inferred=True)
    writer = open_writer(tmp_path, store=racing(tmp_path, lambda: pin(tmp_path, theirs), "_features"))
    assert writer.pin(schema(ID, GEAR, inferred=True), dict) == theirs
    (stored,) = features_files(tmp_path).values()
    assert writer.dataset_id == json.loads(stored)["dataset_id"]


def test_a_race_to_add_the_same_feature_makes_one_version(begun):
    extended = schema(ID, SPEED, GEAR)
    assert (
        pin(begun, extended, store=racing(begun, lambda: pin(begun, extended), "_features")).version.number
        == 1
    )
    assert len(features_files(begun)) == 2


def test_the_loser_of_a_race_to_add_different_features_is_refused(begun):
    store = racing(begun, lambda: pin(begun, schema(ID, SPEED, GEAR)), "_features")
    with pytest.raises(ConfigError, match="'gear', which is now missing"):
        pin(begun, schema(ID, SPEED, LOAD), store=store)


def test_settings_that_are_pinned_just_after_the_first_commit_do_not_supersede(tmp_path):
    first = pinned_writer(tmp_path)
    store = racing(tmp_path, lambda: write(first, decoded(range(3))), "_features")
    with pytest.raises(ConfigError, match="splits is null"):
        pinned_writer(tmp_path, store=store, splits=HALVES)
    assert Dataset(tmp_path / TOPIC).splits is None
    assert pin(tmp_path, schema(ID, SPEED, GEAR)).version.splits is None


def test_two_split_rules_that_race_to_the_first_commit_never_mix(tmp_path):
    def rival():
        write(pinned_writer(tmp_path, splits=HALVES), decoded(range(10, 20)), partition=1)

    writer = pinned_writer(tmp_path, store=racing(tmp_path, rival, "_begun"))
    pending = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(3)))
    pending.roll()
    with pytest.raises(HeadraceError, match="other settings"):
        writer.log(0).commit(pending)
    assert globbed_ids(tmp_path) == list(range(10, 20))


def test_dead_letters_may_come_before_the_schema(tmp_path):
    writer = pin(tmp_path, None)
    write(writer, decoded([0], bad={0}))
    with pytest.raises(HeadraceError, match="no features yet"):
        _ = Dataset(tmp_path / TOPIC).features
    writer.pin(replace(READER, inferred=True), dict)
    write(writer, decoded([1]))
    assert Dataset(tmp_path / TOPIC).features == READER.features
