import re

import pytest
from playwright.sync_api import expect

from headrace.errors import Fault, HeadraceError, Outage, Reason
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.monitor.server import serve
from headrace.monitor.state import JoinProgress, Progress, ShardStatus
from tests.monitor.browser import chromium
from tests.monitor.scene import JOINED, SPEED, Scene, Writer, decoded

MARKUP = "<img src=x onerror=\"document.title='run'\"></script>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: "ERR_CONNECTION" in line.text or errors.append(line.text))
        yield page
    assert errors == []


@pytest.fixture
def scene():
    scene = Scene(output={"path": "s3://bucket/sets"})
    scene.topic.adopted(SPEED, 2)
    scene.run(20, read=250, lag=40)
    return scene


@pytest.fixture
def url(scene):
    with serve(scene.monitor, scene.config.http) as url:
        yield url


def test_shows_the_figures_and_asks_for_nothing_else(scene, url, page):
    scene.topic.progress(0, Progress(5000, 4000, 5040, 990, scene.now - 12))
    scene.topic.committed(0, [ShardStatus("data/00000-000007.tfrecord", 4000, 3 * 2**20)])
    scene.bad_message(4321, Fault(Reason.TRUNCATED, "it ends inside speed"))
    scene.topic.schemas(1, [Writer("17")])
    scene.topic.decoded(decoded(1, {"driver": [b"Private Name"]}))
    requested = set()
    page.on("request", lambda request: requested.add(request.url))
    page.goto(url)

    expect(page.get_by_role("status").first).to_have_text("Healthy")
    expect(page.locator("#totals .figure")).to_have_text(["250", "40", "990", "4,000", "1"])
    expect(page.locator("#totals")).to_contain_text("oldest read 12 s ago")
    expect(page.locator(".partitions td")).to_have_text(["0", "4,000", "990", "40", ""])
    expect(page.locator(".schemas")).to_contain_text("17read in full")
    expect(page.locator(".features .aside")).to_have_text("3 in version 2")
    expect(page.locator(".features li")).to_have_text(
        ["speed-present bool", "speed float32 or null", "driver bytes"]
    )
    expect(page.locator(".recent-shards td")).to_have_text(
        ["data/00000-000007.tfrecord", "4,000", "3 MiB", "0 s"]
    )
    expect(page.locator(".recent-bad-messages td")).to_have_text(
        ["truncated", "it ends inside speed", "0, 4321", "0 s"]
    )
    page.locator("#lag svg").hover()
    expect(page.locator("#lag output")).to_contain_text("40 at ")
    assert "Private" not in page.content()
    assert requested == {url}


def test_follows_the_service_without_a_reload(scene, page):
    health = page.locator("#health")
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(health).to_have_text("Healthy")
        page.locator(".topic h2").select_text()
        scene.run(40, read=250, lag=5000, growth=400)
        expect(health).to_have_text("Needs attention")
        expect(page.locator(".problem h2")).to_have_text("Falling behind")
        assert page.evaluate("getSelection().toString()") == "cars"

        scene.monitor.outage(Outage("store", "No space left on device"))
        expect(page).to_have_title("Failing · Headrace")
        expect(page.locator(".problem")).to_contain_text(re.compile("store is unavailable.*No space left"))
    expect(health).to_have_text("Not answering")


def test_users_text_stays_text_and_fits_a_phone(scene, url, page):
    scene.bad_message(1, Fault(Reason.MALFORMED, MARKUP))
    scene.topic.schemas(2, [Writer("1", (MARKUP, "x" * 300)), Writer("2", problem=MARKUP)])
    scene.topic.committed(0, [ShardStatus(MARKUP, 1, 1)])
    scene.monitor.outage(Outage("registry", MARKUP))
    scene.topic.adopted(FeatureSet(Feature(name, name, DType.BYTES) for name in (MARKUP, "y" * 300)), 3)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(url)
    for part in ("#problems", ".features", ".schemas", ".recent-shards", ".recent-bad-messages"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert not any(
        page.locator(".scroller").evaluate_all("all => all.map(it => it.scrollWidth - it.clientWidth)")
    )


def test_row_steps_and_a_throughput_that_counts_dropped_rows(page):
    scene = Scene(**JOINED)
    scene.topic.decoded(decoded(10, timeless=10))
    scene.run(20, read=1000, dropped=998)
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(page.locator("#totals dl").first).to_contain_text(re.compile(r"1,000.*, 0\.2% kept"))
        steps = page.locator(".row-steps").first
        expect(steps.locator("td.number")).to_have_text(["19,960", "10"])
        expect(steps.locator(".aside")).to_have_text("50 of 20,010 rows kept")
        expect(page.locator(".problem h2")).to_have_text("Rows of cars lack a time")
        page.locator("#throughput svg").hover()
        expect(page.locator("#throughput output")).to_contain_text("1,000 at ")
    assert "Private" not in str(scene.monitor.status())


def test_a_join_has_its_own_section_which_fits_a_phone(page):
    scene = Scene(**JOINED)
    join = scene.monitor.joins["ctr"]
    join.adopted(SPEED, 0)
    join.matched(8000, {"clicks": 2, "owners": 7999})
    join.committed([ShardStatus("a", 900, 2048)], {"sample": 7099, "unlabelled": 12}, 1)
    join.progress(JoinProgress(4200, 300, MARKUP, {"clicks": 3}))
    page.set_viewport_size({"width": 375, "height": 700})
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(page.locator(".join > .heading")).to_contain_text("joins cars to clicks and owners")
        expect(page.locator(".join .figure")).to_have_text(["5 min", "4,200", "8,000", "900", "1"])
        expect(page.locator(".join .totals")).to_contain_text(f"for {MARKUP}")
        expect(page.locator(".matches td")).to_have_text(
            ["clicks label", "2", "0.025%", "3", "owners lookup", "7,999", ">99.9%", ""]
        )
        expect(page.locator(".dropped-rows td.number")).to_have_text(["7,099", "12", "0"])
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        join.stopped(HeadraceError(MARKUP))
        expect(page.locator(".problem")).to_contain_text(["The join ctr has stopped"])
        assert page.locator("img").count() == 0


def test_a_service_that_is_starting_in_light_and_dark(page):
    scene = Scene(**JOINED)
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(page.locator("#health")).to_have_text("Starting")
        expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|null|Infinity|∞"))
        brightness = {}
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))
    assert brightness["dark"] < 60 < 200 < brightness["light"]
