"""The page's verdicts on a real service, which reads several topics from Apache Kafka."""

import math
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from headrace.errors import HeadraceError
from headrace.monitor.state import RECENT_SECONDS
from tests.ingest.rig import BAD, SCHEMA, Rig, encode, events

READINGS = SCHEMA | {
    "fields": [
        *SCHEMA["fields"],
        *({"name": f"sensor{number}", "type": "float"} for number in range(30)),
        {"name": "silent", "type": ["null", "float"]},
        {"name": "broken", "type": "float"},
    ]
}
READING = {f"sensor{number}": number for number in range(30)} | {"silent": None, "broken": math.nan}
UNREADABLE = SCHEMA | {"fields": [{"name": "id", "type": "string"}]}


@contextmanager
def unreachable(kafka):
    """To its clients this is a stopped broker, and it spares the test a restart."""
    port = int(kafka.slow.properties["bootstrap.servers"].rpartition(":")[2])
    kafka.slow.refuse(port)
    try:
        yield
    finally:
        kafka.slow.listen(port)


class Visit:
    """Each method is a step of the one test, since a service takes seconds to start."""

    def __init__(self, rig, registry, page):
        self.rig, self.page = rig, page
        self.big, self.payments = f"{rig.topic}-big", f"{rig.topic}-payments"
        for name in (self.big, self.payments):
            rig.broker.create_topic(name)
        rig.use_registry(registry)
        rig.kafka |= rig.broker.slow.properties | {
            "reconnect.backoff.max.ms": 200,
            "session.timeout.ms": 30_000,
        }
        rig.settings["topics"] = {
            self.big: {"on_error": "stop"},
            self.payments: {"on_schema_error": "dead-letter"},
        }
        self.readings_id = rig.register(registry, READINGS, f"{self.big}-value")
        self.payments_id = rig.register(registry, SCHEMA, f"{self.payments}-value")
        self.unreadable_id = rig.register(registry, UNREADABLE, "other-value")
        self.health, self.titles = page.locator("#health"), page.locator(".problem h2")
        self.waiting = page.locator("#totals dl", has_text="Waiting in Kafka").locator(".figure")

    def section(self, name):
        return self.page.locator(".topic", has=self.page.get_by_role("heading", name=name))

    def send_readings(self, count):
        rows = (READING | {"id": each, "note": "Private Name"} for each in range(count))
        self.rig.send([encode(row, READINGS, self.readings_id) for row in rows], topic=self.big)

    def see_features_before_any_commit(self):
        self.send_readings(2000)
        self.rig.send([*events([1], schema_id=self.payments_id), None, None], topic=self.payments)
        card = self.section(self.big).locator(".features")
        expect(card.locator("td .tag")).to_have_text(["always null", "always NaN"])
        expect(card.locator("tbody tr")).to_have_count(34)
        expect(card.locator(".aside")).to_contain_text("34 in version 0")
        card.get_by_role("searchbox").fill("sensor29")
        expect(card.locator("td")).to_have_text(["sensor29 float32", "0%", "29", "value always 29"])
        expect(self.section(self.payments).locator(".counts")).to_contain_text("3 messages · 2 tombstones")
        expect(self.health).to_have_text("Healthy")
        assert "Private" not in self.page.content()
        assert not list(self.rig.folder.glob("out/*/data/*"))

    def see_a_small_topic_go_bad_and_recover(self):
        self.send_readings(2000)
        truncated = b"\0" + self.payments_id.to_bytes(4) + BAD
        unreadable = encode({"id": "x"}, UNREADABLE, self.unreadable_id)
        self.rig.send([unreadable, *[truncated] * 12], topic=self.payments)
        expect(self.titles).to_have_text(
            [
                f"81% of recent messages in {self.payments} are bad",
                f"Schema {self.unreadable_id} of {self.payments} cannot be read",
            ]
        )
        expect(self.health).to_have_text("Needs attention")
        card = self.section(self.payments).locator(".recent-bad-messages")
        expect(card.locator(".tag")).to_have_text(["incompatible-schema", "truncated"])
        expect(card.locator(".note code")).to_have_text(
            [
                f"{self.rig.output['path']}/{self.payments}/dead-letters/",
                f"headrace replay CONFIG {self.payments}",
            ]
        )
        self.rig.clock.advance(RECENT_SECONDS)
        expect(self.health).to_have_text("Healthy")
        expect(self.section(self.payments).locator(".schemas")).to_contain_text(
            re.compile("unreadable.*5 min ago")
        )

    def see_an_outage_and_its_backlog(self, decoder_answers):
        expect(self.waiting).to_have_text("0")
        with unreachable(self.rig.broker):
            decoder_answers.clear()
            self.send_readings(3000)
            expect(self.titles).to_have_text(["Kafka is unavailable"])
            expect(self.waiting).to_have_text("unknown")
        expect(self.waiting).to_have_text("3,000")
        expect(self.page.locator("#lag svg")).to_have_attribute("aria-valuetext", re.compile("^3,000"))
        self.rig.clock.advance(12)
        expect(self.titles).to_have_text([f"Catching up on {self.big}"])
        expect(self.health).to_have_text("Healthy")
        decoder_answers.set()
        expect(self.waiting).to_have_text("0")

    def see_the_service_stop_itself(self, running):
        self.rig.send([BAD], topic=self.big)
        expect(self.titles.first).to_have_text(f"{self.big} has stopped")
        self.rig.broker.delete_topic(self.payments)
        with pytest.raises(HeadraceError, match="2 topics have stopped"):
            running.result()
        expect(self.titles).to_have_text(["Headrace stopped itself"])
        expect(self.page.locator(".problem p")).to_contain_text(
            re.compile(r"exited on .*\d\d:\d\d:\d\d, \d+ s ago")
        )
        expect(self.page.locator(".problem samp")).to_contain_text(
            f"{self.big}[0] offset 7000: wrong-framing"
        )


def test_the_verdicts(kafka, registry, tmp_path, topic, page, decoder_answers):
    visit = Visit(Rig(kafka, topic, tmp_path), registry, page)
    decoder_answers.set()
    with visit.rig.running() as running:
        running.wait_for(running.service.started.is_set, "the status page")
        page.goto(running.service.url)
        visit.see_features_before_any_commit()
        visit.see_a_small_topic_go_bad_and_recover()
        visit.see_an_outage_and_its_backlog(decoder_answers)
        visit.see_the_service_stop_itself(running)
