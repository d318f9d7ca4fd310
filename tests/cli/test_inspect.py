import json
import re

import pytest

from headrace.demo.broker import EmbeddedBroker
from tests.cli.desk import Desk, array, encode, headrace, record
from tests.needs import public_data

NOON_MS = 1_767_268_800_000  # 2026-01-01T12:00:00Z
CAR = record("Car", id="long", speed=["null", "float"], stops=array("int"), photo="bytes")
CARS = [
    {"id": 2**60 + n, "speed": None if n % 4 == 3 else n / 10, "stops": [7] * (n % 3), "photo": b"\xff\0"}
    for n in range(40)
]
HOSTILE = "[red]a[/b]\x1b[2J\x9b\n:smile:"
ESCAPED = r"[red]a[/b]\x1b[2J\x9b\n:smile:"


@pytest.fixture(scope="module")
def cars(tmp_path_factory):
    with EmbeddedBroker() as broker:
        desk = Desk(tmp_path_factory.mktemp("cars"), broker, "cars", partitions=2)
        desk.use_schema(CAR, splits={"by": "id", "fractions": {"train": 0.75, "eval": 0.25}})
        desk.settings["output"]["compression"] = "gzip"
        values = [*(encode(CAR, each) for each in CARS), b"", None]
        desk.send(values, timestamp=[NOON_MS + 1000 * n for n in range(len(values))])
        desk.ingest()
    return desk.dataset


@pytest.fixture
def terminal(monkeypatch):
    """Runs a command as in a colour terminal, and takes out Headrace's own colours."""

    def run(width, *arguments):
        for name, value in {"COLUMNS": width, "FORCE_COLOR": 1, "TERM": "xterm"}.items():
            monkeypatch.setenv(name, str(value))
        outcome = headrace(*arguments)
        assert outcome.code == 0 and "\x1b[1m" in outcome.out
        return outcome._replace(out=re.sub(r"\x1b\[\d+m", "", outcome.out))

    return run


def report(dataset):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(headrace("inspect", dataset, "--json").out, parse_constant=refuse)


def test_json_has_counts_offsets_times_statistics_samples_and_dead_letters(cars):
    found = report(cars)
    assert (found["version"], found["topic"], found["records"], found["shards"]) == (1, "cars", 40, 4)
    assert found["bytes"] == sum(path.stat().st_size for path in cars.rglob("*.gz"))
    assert (found["first_time"], found["last_time"]) == ("2026-01-01T12:00:00Z", "2026-01-01T12:00:39Z")
    assert sum(each["records"] for each in found["splits"]) == 40
    ranges = [(each["first_offset"], each["next_offset"], each["records"]) for each in found["partitions"]]
    assert ranges == [(0, 21, 20)] * 2
    assert (found["features"]["id"]["max"], found["features"]["speed"]["null_ratio"]) == (2**60 + 39, 0.25)
    assert len(found["samples"]) == 3
    for row in found["samples"]:
        assert row == CARS[row["id"] - 2**60] | {"photo": {"base64": "/wA="}}
    (letters,) = found["dead_letters"]
    assert (letters["reason"], letters["count"], letters["example"]["offset"]) == ("truncated", 1, 20)


def test_a_wide_terminal_gets_tables(cars, terminal):
    outcome = terminal(160, "inspect", cars)
    assert outcome.line("40 records in 4 shards")
    assert outcome.line("From") == "From 2026-01-01 12:00:00 to 2026-01-01 12:00:39 UTC"
    assert outcome.line("1 0 to 20 20 2").endswith("tombstones: 1")
    assert re.fullmatch(r"speed float32\? 25% 0 1.9 3.8 1.152 [▁-█]+", outcome.line("speed float32"))
    assert outcome.line("stops int64[*]").endswith("0 to 2 items")
    assert outcome.line("truncated 1 partition 0 offset 20")


@pytest.mark.parametrize("width", [30, 60, 80, 100, 130])
def test_any_width_is_filled_and_never_overrun(cars, terminal, width):
    outcome = terminal(width, "inspect", cars)
    assert max(map(len, outcome.out.splitlines())) <= width
    assert all(word in outcome.out for word in ["1.152", "25%", "truncated", "tombstone"])


def test_a_table_is_kept_where_shorter_numbers_make_it_fit(cars, terminal):
    outcome = terminal(90, "inspect", cars)
    assert outcome.line("id int64").startswith("id int64 1.153e+18")
    assert outcome.line("stops int64[*]").endswith("0 to 2 items")


def test_markup_and_escapes_stay_text(tmp_path, broker, terminal):
    desk, schema = Desk(tmp_path, broker), record("R", note="string")
    desk.use_schema(schema, features={"overrides": {"note": {"name": HOSTILE}}})
    desk.topic_settings["splits"] = {"by": HOSTILE, "fractions": {"all": 1}}
    desk.send([encode(schema, {"note": HOSTILE})])
    desk.ingest()
    for command, mentions in [(("inspect", desk.dataset), 6), (("check", desk.config), 3)]:
        wide, narrow = (terminal(width, *command).out for width in (160, 50))
        assert wide.count(ESCAPED) == mentions and ESCAPED in narrow
        assert (wide + narrow).replace("\n", "").isprintable()
    assert report(desk.dataset)["samples"] == [{HOSTILE: HOSTILE}]
    assert headrace("inspect", desk.dataset, "--json").out.isascii()


def test_numbers_that_json_lacks(tmp_path, broker):
    desk, schema = Desk(tmp_path, broker), record("R", x="double")
    desk.use_schema(schema, features={"doubles": "float64"})
    desk.send([encode(schema, {"x": x}) for x in (float("nan"), float("inf"), 1.7e308, -1.7e308)])
    desk.ingest()
    assert report(desk.dataset)["samples"] == [{"x": "nan"}, {"x": "inf"}, {"x": 1.7e308}]
    assert headrace("inspect", desk.dataset).line("x float64").endswith("1 NaN, 1 infinite")


def test_ztf_keeps_the_digits_that_tell_its_dates_apart(tmp_path, broker, terminal):
    desk = Desk(tmp_path, broker)
    desk.topic_settings.update(framing="container", features={"doubles": "float64"})
    desk.send([path.read_bytes() for path in sorted(public_data("ztf-alerts").glob("ZTF*.avro"))])
    desk.ingest()
    assert "2458814.6" in terminal(80, "inspect", desk.dataset).out


def test_versions_expiry_and_damage(tmp_path, broker):
    desk, old = Desk(tmp_path, broker), record("R", a="int")
    new = old | {"fields": [*old["fields"], {"name": "b", "type": "int", "default": 0}]}
    for schema in (old, new):
        desk.use_schema(schema)
        desk.send([encode(schema, {"a": 1, "b": 2})])
        desk.ingest()
    found = report(desk.dataset)
    assert [(each["added"], each["records"]) for each in found["versions"]] == [([], 1), (["b"], 1)]
    assert found["samples"] == [{"a": 1, "b": 2}, {"a": 1, "b": 0}]
    first, second = sorted(desk.dataset.rglob("*.tfrecord"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    outcome = headrace("inspect", desk.dataset)
    assert outcome.line("1 record in 1 shard") and outcome.line("Left out: 1 expired shard")
    assert second.name in outcome.line("warning")


def test_a_dataset_that_awaits_its_first_message(tmp_path, broker):
    desk = Desk(tmp_path, broker)
    desk.topic_settings["framing"] = "container"
    desk.ingest()
    assert headrace("inspect", desk.dataset).line("No features yet")
    assert report(desk.dataset)["features"] == {}


def test_an_object_store_takes_its_settings_from_the_environment(tmp_path, broker, s3, monkeypatch):
    desk, url = Desk(tmp_path, broker), s3.new_url()
    desk.use_schema("long")
    desk.settings["output"] = {"path": url, "options": s3.options}
    desk.send([encode("long", 7)])
    desk.ingest()
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert report(f"{url}/events")["samples"] == [{"value": 7}]


def test_the_folder_above_a_dataset_gets_a_hint(cars):
    assert headrace("inspect", cars.parent) == (
        2,
        "",
        f"error: there is no dataset at {cars.parent}; try {cars}\n",
    )
