import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from headrace.errors import Fault, HeadraceError, Outage, Reason
from headrace.features.feature import DType, Feature, FeatureSet
from headrace.monitor.server import serve
from headrace.monitor.state import JoinProgress, Progress, ShardStatus
from tests.monitor.scene import JOINED, SPEED, Scene, Writer, decoded

MARKUP = "<img src=x onerror=\"document.title='run'\"></script>"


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
    scene.topic.decoded(decoded(1, {"driver": [b"Private Name"]}, tombstones=3))
    requested = set()
    page.on("request", lambda request: requested.add(request.url))
    page.goto(url)

    expect(page.get_by_role("status").first).to_have_text("Healthy")
    expect(page.locator("#totals .figure")).to_have_text(["250", "40", "990", "4,000", "1", "3"])
    expect(page.locator("#totals")).to_contain_text("oldest read 12 s ago")
    expect(page.locator(".partitions td")).to_have_text(["0", "4,000", "990", "40", ""])
    expect(page.locator(".schemas")).to_contain_text("17read in full")
    expect(page.locator(".features .aside")).to_have_text("1 with no usable value2 in version 2")
    expect(page.locator(".features td.rest")).to_have_text(["speed float32 or null", "driver bytes"])
    expect(page.locator(".recent-shards td")).to_have_text(
        ["data/00000-000007.tfrecord", "4,000", "3 MiB", "0 s"]
    )
    expect(page.locator(".recent-bad-messages td")).to_have_text(
        ["truncated", "it ends inside speed", "0, 4321", "0 s ago"]
    )
    page.locator("#lag svg").hover()
    expect(page.locator("#lag output")).to_contain_text("40 at ")
    assert "Private" not in page.content()
    assert requested == {url, url + "exit", url + "features?dataset=cars"}


def test_follows_the_service_without_a_reload(scene, page):
    health = page.locator("#health")
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(health).to_have_text("Healthy")
        page.locator(".topic h2").select_text()
        scene.run(40, read=250, lag=5000, growth=400)
        expect(health).to_have_text("Needs attention")
        expect(page.locator(".problem h2")).to_have_text("Falling behind on cars")
        assert page.evaluate("getSelection().toString()") == "cars"

        scene.monitor.outage(Outage("store", "No space left on device"))
        expect(page).to_have_title("Failing · Headrace")
        expect(page.locator(".problem")).to_contain_text(re.compile("store is unavailable.*No space left"))

        page.route(url, lambda route: route.abort("connectionrefused"))
        expect(health).to_have_text("Not answering")
        expect(page.locator(".problem")).to_contain_text(re.compile(r"last answered on .*:\d\d, \d+ s ago"))
    expect(health).to_have_text("Stopped")
    expect(page.locator(".problem h2")).to_have_text("Headrace was told to stop")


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
    headings = page.locator(".recent-bad-messages td").evaluate_all(
        "all => all.map(it => JSON.parse(getComputedStyle(it, '::before').content))"
    )
    assert headings == ["Reason", "Detail", "Partition, offset", "Last seen"]
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert not any(
        page.locator(".scroller").evaluate_all("all => all.map(it => it.scrollWidth - it.clientWidth)")
    )


def test_a_chart_is_read_by_keyboard_and_an_unknown_lag_is_not_zero(scene, url, page):
    scene.lags([50, 60], read=250)
    scene.now += 1
    scene.monitor.outage(Outage("broker", "refused"))
    scene.monitor.turn()
    scene.topic.progress(1, Progress(0, 0, 7))
    page.goto(url)
    expect(page.locator("#totals dl").nth(1)).to_contain_text("≥ 7no end offset for 1 of 2 partitions")
    expect(page.locator(".partitions td:nth-child(4)")).to_have_text(["unknown", "7"])
    for key, value in [
        ("Tab", r"\d+"),
        ("Tab", "unknown"),
        ("ArrowLeft", 60),
        ("ArrowLeft", 50),
        ("ArrowRight", 60),
        ("Home", 40),
        ("End", "unknown"),
    ]:
        page.keyboard.press(key)
        expect(page.locator("figure:focus-within output")).to_have_text(re.compile(f"^{value} at "))
    expect(page.locator("#lag svg")).to_have_attribute("aria-valuetext", re.compile("^unknown at "))


def test_skipped_messages_are_not_offered_for_replay(scene, url, page):
    scene.bad_message(1, Fault(Reason.MALFORMED, "bad"), skipped=[Reason.MALFORMED])
    page.goto(url)
    expect(page.locator(".recent-bad-messages .note")).to_have_text(
        "The config skips malformed messages, so they leave no dead letter to replay."
    )


def test_many_topics_and_features_are_drawn_on_demand(page):
    scene = Scene(topics={"cars": {"format": "example"}, "van.*": {"format": "example"}})
    for number in range(300):
        scene.monitor.add_topic(f"van.{number}")
        scene.monitor.topics[f"van.{number}"].data_lost(1)
    features = FeatureSet(Feature(f"f{number}", f"f{number}", DType.INT64) for number in range(3000))
    scene.topic.adopted(features, 0)
    scene.topic.decoded(decoded(2, {"f2999": [1, 4]}, features))
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(page.locator(".topic h2")).to_have_count(301)
        expect(page.locator("#more-problems")).to_have_text("294 more")
        expect(page.locator(".topic table")).to_have_count(0)
        page.locator(".topic summary").first.click()
        rows = page.locator(".features tbody tr")
        expect(rows).to_have_count(100)
        rows.last.scroll_into_view_if_needed()
        expect(rows).to_have_count(200)
        page.get_by_role("searchbox").fill("F2999")
        expect(rows.locator("td")).to_have_text(["f2999 int64", "0%", "2.5", "14"])
        expect(rows.get_by_role("img")).to_have_accessible_name(re.compile("from 1 to 4: 1, 0, 0, 1$"))
        scene.monitor.remove_topic("van.0")
        expect(page.locator(".topic h2")).to_have_count(300)
        expect(page.get_by_role("searchbox")).to_be_focused()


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
        expect(page.locator(".dead-letters")).to_contain_text(
            re.compile("sets/ctr/dead-letters/.*cannot be replayed")
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        join.stopped(HeadraceError(MARKUP))
        expect(page.locator(".problem")).to_contain_text(["The join ctr has stopped"])
        assert page.locator("img").count() == 0


def test_a_service_that_is_starting_in_light_and_dark(page):
    scene = Scene(**JOINED)
    with serve(scene.monitor, scene.config.http) as url:
        page.goto(url)
        expect(page.locator("#health")).to_have_text("Starting")
        expect(page.locator("main")).not_to_contain_text(
            re.compile("NaN|undefined|null(?! values)|Infinity|∞")
        )
        expect(page.locator("dl:has(.unknown) dt")).to_have_text(
            ["Records a second", "Waiting in Kafka", "Delay", "Rows waiting"]
        )
        brightness = {}
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            brightness[scheme] = max(map(int, re.findall(r"\d+", colour)))
    assert brightness["dark"] < 60 < 200 < brightness["light"]


def test_the_reason_for_an_exit_outlasts_a_restart(scene, page):
    with pytest.raises(HeadraceError), serve(scene.monitor, scene.config.http) as url:
        with page.expect_response(url + "exit"):
            page.goto(url)
        raise HeadraceError(MARKUP)
    restarted = Scene(http={"port": urlsplit(url).port}, now=scene.now + 1)
    with serve(restarted.monitor, restarted.config.http):
        expect(page.locator(".problem h2")).to_have_text("Headrace has been restarted")
        expect(page.locator(".problem samp")).to_have_text(MARKUP)
        expect(page.locator("#health")).to_have_text("Starting")
