"""`inspect --json` and `drift`, as a user runs them."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from headrace.demo.broker import EmbeddedBroker
from tests.cli.desk import HEADRACE, Desk, array, encode, headrace, record
from tests.docs import examples, table_keys
from tests.drift.tables import store
from tests.needs import ROOT
from tests.shards.writing import HOUR_MS, both_formats
from tests.transcripts import matches

PAGE = "docs/drift.md"
COUNTRY = {"type": "enum", "name": "Country", "symbols": ["US", "DE", "FR", "BR"]}
ORDER = record(
    "Order",
    order_id="long",
    created={"type": "long", "logicalType": "timestamp-millis"},
    price="double",
    country=COUNTRY,
    gift="boolean",
    coupon=["null", "string"],
    sizes=["null", array("int")],
)


def now_ms():
    return round(time.time() * 1000)


def send_orders(desk, numbers, hours_ago, price=1, countries=(0.5, 0.3, 0.2, 0)):
    rng, time_ms = np.random.default_rng(numbers.start), now_ms() - hours_ago * HOUR_MS
    orders = [
        {
            "order_id": number,
            "created": time_ms,
            "price": price * rng.lognormal(3, 1.5),
            "country": COUNTRY["symbols"][rng.choice(4, p=countries)],
            "gift": bool(rng.random() < 0.2),
            "coupon": None if rng.random() < 0.7 else "WELCOME",
            "sizes": None if rng.random() < 0.1 else rng.integers(36, 46, rng.integers(1, 4)).tolist(),
        }
        for number in numbers
    ]
    desk.send([encode(ORDER, each) for each in orders], timestamp=[time_ms] * len(orders))
    return orders


def save_baseline(dataset, path):
    path.write_text(headrace("inspect", dataset, "--json").out)
    return path


def drift(*arguments):
    outcome = headrace("drift", *arguments, "--json")
    report = json.loads(outcome.out)
    assert outcome.code == (3 if report["drifted"] else 0)
    return report


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A baseline of old orders. After it, one shard holds more of those and then today's, which differ."""
    with EmbeddedBroker() as broker:
        desk = Desk(tmp_path_factory.mktemp("shop"), broker, "orders")
        desk.use_schema(ORDER, features={"metadata": ["offset", "timestamp"]})
        desk.settings["output"]["path"], desk.dataset = "dataset", desk.folder / "dataset/orders"
        desk.orders = send_orders(desk, range(3000), hours_ago=100)
        desk.ingest()
        desk.baseline = save_baseline(desk.dataset, desk.folder / "baseline.json")
        send_orders(desk, range(3000, 5000), hours_ago=50)
        send_orders(desk, range(5000, 5500), hours_ago=1, price=4, countries=(0.3, 0.15, 0.1, 0.45))
        desk.ingest()
    return desk


@pytest.fixture
def small(tmp_path):
    rng = np.random.default_rng(0)
    dataset = store(tmp_path, {"x": rng.random(200), "word": rng.choice(["a", "b"], 200)})
    return dataset, save_baseline(dataset, tmp_path / "baseline.json")


def test_inspect_gives_percentiles_and_frequent_values(shop):
    features = json.loads(shop.baseline.read_text())["features"]
    prices = np.sort(np.float32([each["price"] for each in shop.orders]))
    assert features["price"]["percentiles"] == {
        f"p{n}": prices[30 * n - 1] for n in (1, 5, 25, 50, 75, 95, 99)
    }
    for name, value, shown in [
        ("country", "US", "US"),
        ("gift", False, "false"),
        ("coupon", "WELCOME", "WELCOME"),
    ]:
        values = [each[name] for each in shop.orders if each[name] is not None]
        count = values.count(value)
        assert features[name]["top_values"][0] == {
            "value": shown,
            "count": count,
            "share": count / len(values),
        }
    assert features["country"]["distinct"] == 3
    assert features["country"]["percentiles"] is features["price"]["top_values"] is None
    shown = headrace("inspect", shop.dataset)
    assert shown.line("country 4 US") and shown.line("sizes 36 36 38")
    assert headrace("inspect", shop.dataset, "--json") == headrace("inspect", shop.dataset, "--json")


def test_the_last_day_shows_what_the_whole_dataset_hides(shop):
    assert drift(shop.dataset, shop.baseline)["drifted"] == []
    report = drift(shop.dataset, shop.baseline, "--last", "1d")
    assert (report["drifted"], report["sampled_rows"], report["warnings"]) == (["country", "price"], 500, [])
    assert [each["name"] for each in report["features"][:2]] == report["drifted"]
    moving = {each["name"] for each in report["features"] if each["moving"]}
    assert moving == {"order_id", "created", "kafka-offset", "kafka-timestamp"}
    (sizes,) = (each for each in report["features"] if each["name"] == "sizes")
    assert {each["name"] for each in sizes["measures"]} == {"values", "null arrays", "array lengths"}
    assert sorted(table_keys(PAGE, "Key")) == sorted(report)


def test_threshold_and_ignore(shop):
    last_day = (shop.dataset, shop.baseline, "--last", "1d")
    assert drift(*last_day, "--threshold", "0.4")["drifted"] == ["country"]
    report = drift(*last_day, "--ignore", "cou*", "--ignore", "price")
    assert (report["drifted"], report["ignored"]) == ([], ["country", "coupon", "price"])


def test_the_manuals_example(shop, monkeypatch):
    monkeypatch.chdir(shop.folder)
    command, _, shown = examples(PAGE, "console")[0].partition("\n")
    outcome = headrace(*command.split()[2:])
    assert outcome.code == 3
    assert matches(shown, "".join(f"{line.rstrip()}\n" for line in outcome.out.splitlines())), outcome.out


def test_the_manuals_gate_stops_training(shop, tmp_path):
    (tmp_path / "dataset").symlink_to(shop.dataset.parent)
    baseline = Path(shutil.copy(shop.baseline, tmp_path))
    (tmp_path / "train.py").write_text("print('trained')")
    script = examples(PAGE, "sh")[1].replace("7d", "1d")
    environment = os.environ | {"PATH": f"{HEADRACE.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, "trained" in done.stdout) == (3, False)
    assert json.loads(baseline.read_text())["records"] == 3000


@pytest.mark.parametrize("width", [30, 80])
def test_users_text_stays_text_and_fits(tmp_path, monkeypatch, width):
    hostile = "[red]a[/b]\x1b[2J\n"
    before = store(tmp_path / "a", {hostile: np.full(99, "p50"), "gone\x1b[2J": np.ones(99)})
    now = store(tmp_path / "b", {hostile: np.array([hostile, "y" * 9000] * 50)})
    baseline = save_baseline(before, tmp_path / "baseline.json")
    for name, value in {"COLUMNS": width, "TTY_COMPATIBLE": 1, "NO_COLOR": 1, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, str(value))
    out = (
        headrace("drift", now, baseline)
        .out.replace("\x1b[1m", "")
        .replace("\x1b[2m", "")
        .replace("\x1b[0m", "")
    )
    assert out.replace("\n", "").isprintable() and out.count(r"[red]a[/b]\x1b[2J\n") == 3
    assert max(map(len, out.splitlines())) <= width


@both_formats
def test_features_that_came_went_or_changed_type(tmp_path, file_format):
    ones = np.ones(50, np.int64)
    before = store(tmp_path / "a", {"kept": ones, "gone": ones, "zip": ones, "wider": ones})
    table = {"kept": ones, "new": ones, "zip": ones.astype(str), "wider": ones * 1.0}
    now = store(tmp_path / "b", table, file_format=file_format)
    baseline = save_baseline(before, tmp_path / "baseline.json")
    shutil.rmtree(before)
    report = drift(now, baseline)
    assert (report["added"], report["removed"], report["drifted"]) == (["new"], ["gone"], ["gone", "zip"])
    assert report["retyped"] == {"zip": ["number", "bytes"]}
    shown = headrace("drift", now, baseline)
    assert shown.line("Removed: gone") and shown.line("Changed type: zip (number to bytes)")
    assert shown.line("Added").endswith("new") and shown.line("warning: with a sample of 50 rows")
    assert drift(now, baseline, "--ignore", "gone", "--ignore", "zip")["drifted"] == []


def test_a_dataset_of_the_first_release_with_two_versions_and_the_first_baseline():
    released = ROOT / "tests/released"
    report = drift(released / "format-1/rides", released / "baseline-1.json")
    assert {measure["distance"] for each in report["features"] for measure in each["measures"]} == {0}


def test_an_object_store(s3, monkeypatch, small):
    url = store(
        s3.new_url(),
        {"x": np.full(200, 5.0), "word": np.array(["a", "b"] * 100)},
        output={"options": s3.options},
    )
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert drift(url, small[1])["drifted"] == ["x"]


def test_no_rows_is_a_failure(small):
    dataset, baseline = small
    stale = headrace("drift", dataset, baseline, "--last", "1h")
    assert (
        stale.code == 1 and "no rows since" in stale.err and "newest is from 2026-01-01 12:00:00" in stale.err
    )
    (shard,) = dataset.glob("data/*")
    shard.write_bytes(shard.read_bytes()[:-1])
    damaged = headrace("drift", dataset, baseline)
    assert damaged.code == 1 and shard.name in damaged.err
    assert "could not be read" in headrace("drift", dataset, save_baseline(dataset, shard.with_name("a"))).err
    shard.unlink()
    expired = headrace("drift", dataset, baseline)
    assert expired.code == 1 and "its shards have expired" in expired.err
    assert "dataset was empty" in headrace("drift", dataset, save_baseline(dataset, baseline)).err


def test_a_cut_through_a_shard_with_no_times_is_said_to_be_an_estimate(tmp_path, small):
    times_ms = now_ms() - HOUR_MS * np.arange(100)[::-1]
    dataset = store(tmp_path / "b", {"x": np.ones(100)}, times_ms=[times_ms])
    report = drift(dataset, small[1], "--last", "29h30m")
    assert report["sampled_rows"] == 30 and "is an estimate" in report["warnings"][-1]


def test_a_baseline_that_windows_saved(small):
    dataset, baseline = small
    expected = drift(dataset, baseline)
    baseline.write_text(baseline.read_text(), "utf-8-sig", newline="\r\n")
    assert drift(dataset, baseline) == expected


def changed(change):
    def apply(text):
        change(report := json.loads(text))
        return json.dumps(report).encode()

    return apply


def test_a_baseline_needs_no_whole_rows(small):
    dataset, baseline = small
    expected = drift(dataset, baseline)
    trim = changed(lambda report: (report.pop("samples"), report.pop("features")))
    baseline.write_bytes(trim(baseline.read_text()))
    assert drift(dataset, baseline) == expected


def profile(report, name):
    return report["baseline"]["features"][name]


BAD_BASELINES = {
    "is not the output of `inspect --json`: Input data was truncated": lambda text: text[:-50].encode(),
    "is not the output of `inspect --json`: Object missing": lambda text: b'{"version": 1}',
    "is not the output of `inspect --json`: Expected `object`": lambda text: b"[]",
    "is empty": lambda text: b"",
    "is not text": lambda text: b"\x1f\x8b\x08\x08\xff",
    "is from an earlier release": changed(lambda report: report.pop("baseline")),
    "has a baseline of version 2": changed(lambda report: report["baseline"].update(version=2, features=[])),
    "out of order": changed(lambda report: profile(report, "x")["numbers"]["percentiles"].reverse()),
    "length >= 101": changed(lambda report: profile(report, "x")["numbers"]["percentiles"].pop()),
    "`int` >= 1": changed(lambda report: profile(report, "x")["numbers"].update(size=0)),
    "more than the total": changed(lambda report: profile(report, "word")["categories"].update(total=3)),
}


def test_a_bad_baseline_is_named(small):
    dataset, baseline = small
    text = baseline.read_text()
    for message, spoil in BAD_BASELINES.items():
        baseline.write_bytes(spoil(text))
        outcome = headrace("drift", dataset, baseline)
        assert outcome.code == 2 and outcome.err.startswith(f"error: {baseline} ") and message in outcome.err


def test_mistakes_in_the_arguments(small, shop):
    dataset = small[0]
    for arguments, message in [
        ((dataset, "missing.json"), "cannot read the baseline missing.json"),
        ((dataset, dataset), "Is a directory"),
        ((dataset, shop.baseline), "the baseline is of 'orders', and has none of the features"),
        ((*small, "--last", "1"), "--last: expected a duration"),
        ((*small, "--last", "0d"), "--last: expected a duration"),
        ((*small, "--threshold", "10"), "--threshold: expected a distance"),
        ((*small, "--threshold", "nan"), "--threshold: expected a distance"),
        ((*small, "--ignore", "wort"), "did you mean 'word'?"),
        ((*small, "--ignore", "*"), "leaves no feature"),
    ]:
        outcome = headrace("drift", *arguments)
        assert outcome.code == 2 and message in outcome.err
