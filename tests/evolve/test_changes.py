"""What a dataset makes of its writers' changes, through the service."""

import json

import pytest

import headrace
from headrace.errors import BadMessage, ConfigError
from headrace.shards.dataset import Dataset
from tests.decode.avro.generate import array, encode, record
from tests.shards.writing import both_formats

MILLIS, MICROS, NANOS = (
    {"type": "long", "logicalType": f"timestamp-{unit}"} for unit in ("millis", "micros", "nanos")
)
NOON_MS = 1_767_268_800_000


@both_formats
def test_a_running_service_follows_every_kind_of_change(changing):
    item = record("Item", sku="string")
    first = record(id="int", note="string", size="int", items=array(item))
    changing.write(first, {"id": 0, "note": "a", "size": 1, "items": [{"sku": "x"}, {"sku": "y"}]})
    changing.topic_settings["evolve"] = True
    with changing.running() as running:
        running.wait_for_metric("read_messages_total", 1)
        item = record("Item", sku="string", count=("int", 1), price="double")
        second = record(id="long", size=["null", "int"], items=array(item), zone=("string", "eu"), age="int")
        items = [{"sku": "z", "count": 4, "price": 2.5}]
        changing.write(second, {"id": 2**40, "size": None, "items": items, "zone": "us", "age": 7})
        changing.write(first, {"id": 1, "note": "b", "size": 0, "items": [{"sku": "w"}]})
        running.wait_for_metric("read_messages_total", 3)
        running.stop()
    assert {name: changing.column(name) for name in changing.rows()[0]} == {
        "id": [0, 1, 2**40],
        "note": ["a", "b", None],
        "size": [1, 0, None],
        "items.sku": [["x", "y"], ["w"], ["z"]],
        "items.count": [[1, 1], [1], [4]],
        "items.price": [[None, None], [None], [2.5]],
        "zone": ["eu", "eu", "us"],
        "age": [None, None, 7],
    }
    assert [each.features_version for each in Dataset(changing.path).shards()] == [0, 1]
    assert changing.versions[-1].format == 2
    assert headrace.statistics(changing.path)["age"].null_ratio == pytest.approx(2 / 3)
    assert (len(changing.ingest()), len(changing.versions)) == (3, 2), "a restart adds nothing"


@both_formats
def test_without_evolve_it_goes_on_through_what_its_features_can_hold(changing):
    money = {
        "type": "fixed",
        "name": "Money",
        "size": 2,
        "logicalType": "decimal",
        "precision": 4,
        "scale": 1,
    }
    gear = {"type": "enum", "name": "Gear", "symbols": ["D"]}
    first = record(id="int", speed="float", at=MILLIS, gear=gear, times=array(MICROS), paid=money)
    changing.write(
        first, {"id": 0, "speed": 1.5, "at": NOON_MS, "gear": "D", "times": [1], "paid": b"\0\x0f"}
    )
    changing.ingest()
    money = {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 2}
    second = record(
        id="long", speed="double", at=MICROS, gear="string", times=array(MILLIS), paid=money, x="int"
    )
    row = {"speed": 2.5, "at": NOON_MS * 1000 + 999, "gear": "R", "times": [2, 3], "paid": b"\x19", "x": 1}
    changing.write(second, row | {"id": 2**40}, row | {"id": 1, "times": [2**62]})
    rows = changing.ingest()
    assert [(row["id"], row["speed"], row["gear"], row["paid"]) for row in rows] == [
        (0, 1.5, "D", 1.5),
        (2**40, 2.5, "R", 0.25),
    ]
    assert changing.numbers("at") == [NOON_MS, NOON_MS]
    assert next(iter(headrace.read_shards(changing.path)))["times"].values.tolist() == [1, 2000, 3000]
    (letter,) = changing.dead_letters()
    assert "times is too far from 1970 for timestamp-micros" in letter["detail"]
    assert len(changing.versions) == 1


def test_a_time_keeps_its_unit_as_a_float_and_after_an_edit_of_the_schema(changing):
    changing.set_schema(first := record(id="int", at=MILLIS))
    changing.write(first, {"id": 0, "at": 7})
    changing.ingest(features={"overrides": {"at": {"dtype": "float64"}}})
    changing.set_schema(second := record(id="int", at=NANOS, more=("int", 0)))
    changing.write(second, {"id": 1, "at": 8_500_000, "more": 1})
    assert [row["at"] for row in changing.ingest()] == [7, 8.5]


def test_a_dataset_that_recorded_no_units_takes_those_of_its_latest_rows(changing):
    changing.write(record(id="int"), {"id": 0}, subject="older")
    changing.write(record(id="int", at=(MILLIS, 0)), {"id": 1, "at": NOON_MS})
    changing.ingest()
    (recorded,) = (each for each in (changing.path / "_features").iterdir() if "times" in each.name)
    recorded.unlink()  # The first release wrote no such file.
    changing.write(record(id="int", at=MICROS), {"id": 2, "at": NOON_MS * 1000})
    changing.ingest()
    assert changing.numbers("at") == [0, NOON_MS, NOON_MS]


@both_formats
def test_a_required_time_comes_back_in_its_unit_and_settings_may_await_a_field(changing, caplog):
    changing.write(record(id="int", at=MILLIS), {"id": 0, "at": NOON_MS})
    changing.ingest(evolve=True)
    second = record(id="int", at=MICROS, secret="string", exact="double")
    changing.write(record(id="int", at=MILLIS), {"id": 1, "at": 1})
    features = {"exclude": ["at", "secret"], "overrides": {"exact": {"dtype": "float64"}}}
    changing.ingest(features=features)
    assert "`features` names secret, which no message has had yet" in caplog.text
    changing.write(second, {"id": 2, "at": NOON_MS * 1000, "secret": "s", "exact": 0.1})
    rows = changing.ingest(features=features | {"exclude": "secret"})
    assert [row["at"] and row["at"].timestamp() * 1000 for row in rows] == [NOON_MS, None, NOON_MS]
    assert (rows[2]["exact"], "secret" in rows[2]) == (0.1, False)


def test_going_back_to_earlier_settings_does_not_stop_later_extensions(changing):
    changing.write(record(id="int"), {"id": 0})
    changing.ingest(evolve=True)
    changing.ingest(features={"headers": "h"})
    changing.write(record(id="int", more="int"), {"id": 1, "more": 1})
    assert changing.ingest(features=None) == [{"id": 0, "more": None}, {"id": 1, "more": 1}]


def test_renames_follow_each_other_and_a_union_keeps_whole_numbers_whole(changing):
    def schema(name, alias, *branches):
        renamed = record(id="int", u=["string", "double", *branches], **{name: "int"})
        renamed["fields"][-1]["aliases"] = [alias]
        return renamed

    changing.write(schema("a", "unused"), {"id": 0, "u": "", "a": 0})
    changing.ingest(evolve=True)
    changing.write(schema("b", "a"), {"id": 1, "u": "", "b": 1})
    changing.write(schema("c", "b", "long"), {"id": 2, "u": ("long", 2**40 + 1), "c": 2})
    assert [(row["a"], row["u.long"]) for row in changing.ingest()] == [(0, None), (1, None), (2, 2**40 + 1)]


def test_a_date_takes_no_number_that_32_bits_cannot_hold(changing):
    changing.write(record(id="int", day={"type": "int", "logicalType": "date"}), {"id": 0, "day": 3})
    changing.write(
        record(id="int", day=MILLIS), {"id": 1, "day": NOON_MS}, {"id": 2, "day": 2**62}, subject="s"
    )
    changing.write(record(id="int", day="long"), {"id": 3, "day": NOON_MS}, subject="s")
    changing.ingest(on_schema_error="dead-letter")
    assert changing.numbers("day") == [3, NOON_MS // 86_400_000]
    assert [letter["reason"] for letter in changing.dead_letters()] == ["over-limit", "incompatible-schema"]


def test_a_named_reader_holds_writers_to_its_types_until_it_evolves(changing):
    changing.set_schema(first := record(id="int"))
    changing.write(first, {"id": 0})
    changing.write(record(id="long", more="int"), {"id": 2**40, "more": 1})
    with pytest.raises(BadMessage, match="id is written as long, which cannot be read as int"):
        changing.ingest()
    assert changing.ingest(evolve=True) == [{"id": 0, "more": None}, {"id": 2**40, "more": 1}]
    assert len(changing.ingest()) == 2
    live = headrace.read_kafka(changing.settings, changing.topic).to_arrow().read_all()
    assert live.to_pylist() == changing.rows()


def test_an_edited_schema_extends_a_topic_whose_messages_name_none(changing):

    changing.set_schema(first := record(id="int", gone="int", at=MILLIS))
    changing.send([encode(first, {"id": 0, "gone": 5, "at": 1})])
    changing.ingest(framing="none", evolve=True)
    changing.set_schema(second := record(at=MICROS, new="string", id="long"))
    changing.send([encode(second, {"id": 1, "new": "n", "at": 2000})])
    assert [(row["gone"], row["new"]) for row in changing.ingest()] == [(5, None), (None, "n")]
    assert changing.numbers("at") == [1, 2]


def test_a_new_dataset_still_takes_any_schema(changing):
    changing.set_schema(record(id="string"))
    changing.topic_settings["evolve"] = True
    changing.run_to_end()
    changing.set_schema(schema := record(id="int"))
    changing.write(schema, {"id": 1})
    assert changing.ingest() == [{"id": 1}]


def test_only_a_good_message_extends_the_dataset(changing):
    changing.write(first := record(id="int"), {"id": 0})
    changing.ingest(evolve=True, on_schema_error="dead-letter")
    changing.send([changing.framed(record(id="int", cut="string"), {"id": 1, "cut": "abc"})[:-1]])
    changing.write(record(id="string", beside="int"), {"id": "2", "beside": 1})
    changing.write(record("Other", id="int", other="int"), {"id": 3, "other": 1}, subject="others")
    changing.write(record("far.R", unrelated="int"), {"unrelated": 1}, subject="far")
    wider = record(id="int", kept="int")
    changing.send(
        [changing.framed(wider, {"id": 4, "kept": 1})[:-1], changing.framed(wider, {"id": 5, "kept": 2})]
    )
    changing.write(first, {"id": 6})
    assert changing.ingest() == [{"id": 0, "kept": None}, {"id": 5, "kept": 2}, {"id": 6, "kept": None}]
    reasons = [letter["reason"] for letter in changing.dead_letters()]
    assert reasons == ["truncated", *["incompatible-schema"] * 3, "truncated"]


def test_json_schemas_extend_the_dataset(changing):
    def schema(required, **properties):
        return {"type": "object", "properties": properties, "required": required}

    whole, text = {"type": "integer"}, {"type": "string"}
    items = {"type": "array", "items": schema(["a"], a=whole)}
    changing.write_json(
        schema(["id", "note", "items"], id=whole, note=text, items=items, any={}),
        {"id": 0, "note": "a", "items": [{"a": 1}], "any": [1]},
    )
    changing.ingest(format="json", evolve=True)
    items = {"type": "array", "items": schema(["a", "b"], a={"type": ["integer", "null"]}, b=text)}
    changing.write_json(
        schema(["id", "new", "items"], id=whole, new=whole, items=items),
        {"id": 1, "new": 7, "items": [{"a": None, "b": "x"}]},
    )
    assert changing.ingest() == [
        {"id": 0, "note": "a", "items.a": [1], "items.b": [None], "any": "[1]", "new": None},
        {"id": 1, "note": None, "items.a": [None], "items.b": ["x"], "any": None, "new": 7},
    ]
    assert len(changing.ingest()) == len(changing.versions) == 2


@both_formats
def test_a_feature_can_be_excluded_and_brought_back(changing):
    schema = record(id="int", note=["null", "string"], size="int")
    changing.write(schema, {"id": 0, "note": "a", "size": 1})
    changing.ingest()
    before = headrace.snapshot(changing.path)
    changing.write(schema, {"id": 1, "note": "b", "size": 2})
    assert changing.ingest(features={"exclude": ["note", "size"]}) == [{"id": 0}, {"id": 1}]
    assert changing.rows(snapshot=before) == [{"id": 0, "note": "a", "size": 1}]
    assert [each.format for each in changing.versions][-1] == 2
    with pytest.raises(ConfigError, match="'size' is new, and has no default"):
        changing.ingest(features=None)
    changing.write(schema, {"id": 2, "note": "c", "size": 3})
    assert [row["note"] for row in changing.ingest(features={"exclude": ["size"]})] == ["a", None, "c"]
    assert changing.ingest(features={"include": ["id"]})[0] == {"id": 0}


def test_a_dataset_stays_in_format_1_until_it_evolves(changing):
    changing.write(record(id="int"), {"id": 0})
    changing.ingest(evolve=True)
    changing.write(record(id="long"), {"id": 1})
    changing.ingest()
    assert [json.loads(each.read_text())["format"] for each in (changing.path / "_features").iterdir()] == [1]
