"""The dashboard and the alerts, against a Prometheus that scrapes a real service while things go wrong."""

import json
import re
import subprocess
from contextlib import ExitStack
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import yaml

from headrace.errors import DamagedFile
from headrace.features.row_time import DAY_MS
from headrace.features.statistics import recent
from headrace.joins.step import StepWriter
from headrace.monitor import monitor
from tests.deploy.prometheus import CONFIG_FOLDER, prometheus
from tests.ingest.rig import Rig, encode, events
from tests.joins.shop import LONG_AGO_MS, Shop, click, impression, now_ms
from tests.monitor.scene import get
from tests.needs import ROOT, program
from tests.servers.process import free_port, wait_until

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/headrace.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
SILENT, STUCK = (target["expr"] for target in PANELS["Gone silent or stuck at zero"]["targets"])
RULES = yaml.safe_load((CONFIG_FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"].removeprefix("Headrace"): rule["expr"] for rule in RULES}
MANUAL = (ROOT / "docs/monitoring.md").read_text()

SENSORS = [{"name": name, "type": ["null", "float"]} for name in ("oil", "rpm", "speed", "absent", "idle")]
WORKING = {"oil": 200, "rpm": 900, "speed": 50, "absent": None, "idle": 0}
# Alerts that wait for minutes of stillness are asked about a moment when their window holds only the present.
ALMOST_FIVE_MINUTES = 297


def promtool(*arguments, text=None):
    result = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_config_and_passes_the_rules_tests():
    promtool("check", "config", CONFIG_FOLDER / "prometheus.yml")
    promtool("test", "rules", CONFIG_FOLDER / "alerts.test.yml")


def test_every_alert_has_a_rule_test_a_runbook_and_a_row_in_the_manual():
    names = [rule["alert"] for rule in RULES]
    assert set(re.findall(r'alertname="(\w+)"', (CONFIG_FOLDER / "alerts.test.yml").read_text())) == set(
        names
    )
    assert re.findall(r"^\| `(Headrace\w+)` \|", MANUAL, re.MULTILINE) == names
    assert all(rule["annotations"]["runbook"] for rule in RULES)


def test_panels_have_their_own_ids_and_do_not_overlap():
    panels = DASHBOARD["panels"]
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in panels}) == len(panels)


class Story:
    """One replica, and the things that happen to it. Each step waits for Prometheus to show its effect."""

    def __init__(self, rig, registry, running, prometheus):
        self.rig, self.registry, self.running, self.prometheus = rig, registry, running, prometheus
        self.sent = 0

    def send(self, count, more_fields=(), **readings):
        fields = SENSORS + [{"name": name, "type": "null"} for name in more_fields]
        schema = {"type": "record", "name": "Reading", "fields": fields}
        schema_id = self.rig.register(self.registry, schema)
        self.rig.send([encode(WORKING | dict.fromkeys(more_fields) | readings, schema, schema_id)] * count)
        self.sent += count

    def send_until(self, query, **readings):
        wait_until(lambda: self.send(20, **readings) or self.prometheus.now(query), query)

    def firing(self):
        return {name for name, expression in ALERTS.items() if self.prometheus.now(expression)}

    def all_is_well(self):
        self.prometheus.wait_for("sum(headrace_assigned_partitions) == 2")
        self.send_until("headrace_committed_shards_total > 0 and on () headrace_uncommitted_records > 0")
        self.prometheus.wait_for(f"headrace_committed_records_total == {self.sent}")
        self.prometheus.wait_for("up == 1")
        assert self.firing() <= {"Down", "Stalled"}  # Either can be true for a moment, and so has a `for`.
        assert self.prometheus.now(SILENT) == self.prometheus.now(STUCK) == []

    def sensors_fail(self):
        self.send_until(f"({SILENT}) and on () ({STUCK})", oil=None, rpm=0)
        assert self.features_ever(SILENT) == {"oil"}
        assert self.features_ever(STUCK) == {"rpm"}

    def features_ever(self, query):
        found = self.prometheus.now(f"last_over_time(({query})[5m:250ms])", ahead_seconds=1)
        return {labels["feature"] for labels in found}

    def a_producer_goes_wrong(self):
        self.send(1, ["unheard_of"])
        self.rig.send([None] * 3 + [b"not Avro"] * 200)
        self.sent += 203
        self.prometheus.wait_for(ALERTS["BadMessages"])
        self.prometheus.wait_for("headrace_tombstones_total == 3 and headrace_dropped_writer_fields == 1")
        self.prometheus.wait_for('headrace_bad_messages_total{reason="wrong-framing"} == 200')

    def the_registry_is_away_until_retention_strikes(self):
        self.registry.stop()
        self.send(1, ["newer"])
        self.prometheus.wait_for("headrace_paused == 1")
        self.send(11_000)
        self.prometheus.wait_for(ALERTS["SourceFailing"])
        self.prometheus.wait_for(ALERTS["LagGrowing"])
        self.prometheus.wait_for(ALERTS["Stalled"], ALMOST_FIVE_MINUTES)
        assert [get(self.running.service.url + probe)[0] for probe in ("healthz", "readyz")] == [200, 200]
        self.rig.broker.delete_records(self.rig.topic, 0, self.sent - 10)
        self.registry.start()
        self.prometheus.wait_for(ALERTS["DataLost"])
        self.prometheus.wait_for("sum(headrace_lag_messages) + sum(headrace_uncommitted_records) == 0")

    def the_store_fails(self):
        staging = self.rig.path / "_staging"
        staging.rename(self.rig.folder / "staging")
        staging.symlink_to(staging)  # A loop, because no permission stops root.
        self.send(5)
        self.prometheus.wait_for(ALERTS["StoreFailing"])
        self.prometheus.wait_for('headrace_dependency_down{dependency="store"} == 1')
        staging.unlink()
        self.prometheus.wait_for("sum(headrace_dependency_down) == 0")

    def a_second_replica_takes_a_partition(self):
        self.rig.settings["http"] = {"port": 0}
        with self.rig.running():
            self.prometheus.wait_for('headrace_rebalances_total{kind="revoked"} > 0')
            self.prometheus.wait_for("count(headrace_lag_messages) == 1")

    def it_stops(self):
        self.prometheus.wait_for(ALERTS["LoopStuck"], ALMOST_FIVE_MINUTES)
        promtool("check", "metrics", text=get(self.running.service.url + "metrics")[1])
        self.running.stop()
        self.prometheus.wait_for(ALERTS["Down"])

    def it_returns_with_a_join(self, monkeypatch):
        monkeypatch.setattr(monitor, "_STALL_MARGIN_SECONDS", 0)
        (folder := self.rig.folder / "shop").mkdir()
        shop = Shop(self.rig.broker, "ctr", folder, (1, 1, 1), suffix=f"-{self.rig.topic}")
        shop.use_consumer_protocol()
        shop.settings["http"] = {"port": urlsplit(self.running.service.url).port}
        shop.output["roll"] = {"age": "0.5s"}
        shop.topics["impressions"]["where"] = "id != 0"
        shop.join["where"] = "if(id = 1, request, id::text)::int != 2"
        labels = shop.names["clicks"]
        producer = shop.producer({"transactional.id": labels})
        producer.init_transactions(60)
        with shop.running():
            self.prometheus.wait_for(
                "sum(headrace_assigned_partitions) == 3 and count(headrace_join_stalled)"
            )
            shop.send([b"\xff"], topic=labels)
            producer.begin_transaction()
            producer.produce(labels, *shop.values("clicks", [click(3, 100)]))
            assert producer.flush(60) == 0
            shop.send_rows("impressions", map(impression, range(5)))
            self.prometheus.wait_for(ALERTS["JoinStalled"])
            producer.commit_transaction(60)
            self.prometheus.wait_for(f'headrace_join_matched_rows_total{{input="{labels}"}} == 1')
            self.prometheus.wait_for("headrace_join_stalled == 0 and headrace_join_waiting_rows == 0")

            monkeypatch.setattr(StepWriter, "write", Mock(side_effect=DamagedFile("a shard is damaged")))
            shop.send_rows("impressions", [impression(5), impression(6, at=-LONG_AGO_MS)])
            self.prometheus.wait_for(ALERTS["JoinStopped"])

    def it_returns_to_maintain_a_dataset(self):
        (folder := self.rig.folder / "kept").mkdir()
        rig = Rig(self.rig.broker, f"kept-{self.rig.topic}", folder)
        rig.broker.create_topic(rig.topic, 1)
        rig.use_consumer_protocol()
        rig.settings["http"] = {"port": urlsplit(self.running.service.url).port}
        rig.output["roll"] = {"records": 2}
        rig.send(events(range(2)), timestamp=now_ms() - 2 * DAY_MS)
        rig.send(events(range(2, 8)))
        rig.run_to_end()
        max(rig.shards()).write_bytes(b"damaged")
        rig.output["compact"], rig.topic_settings["retain"] = True, "1d"
        with rig.running():
            self.prometheus.wait_for(ALERTS["UnreadableFiles"])
            self.prometheus.wait_for("headrace_maintenance_expired_records_total == 2")
            self.prometheus.wait_for("headrace_maintenance_merged_shards_total == 2")
            assert "MaintenanceFailing" not in self.firing()
            (rig.path / "_summaries/changes/9999999999.json").write_text("{")
            rig.clock.advance(3600)
            self.prometheus.wait_for(ALERTS["MaintenanceFailing"])

    def it_returns_with_a_topic_that_is_missing(self):
        self.rig.settings["http"] = {"port": urlsplit(self.running.service.url).port}
        self.rig.settings["topics"]["missing"] = {}
        with self.rig.running():
            assert [labels["topic"] for labels in self.prometheus.wait_for(ALERTS["TopicStopped"])] == [
                "missing"
            ]


@pytest.fixture
def story(kafka, registry, topic, tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "PERIOD_SECONDS", 0.5)  # Or a failed sensor would take minutes to show.
    kafka.create_topic(topic, 2)
    rig, port = Rig(kafka, topic, tmp_path), free_port()
    rig.use_registry(registry)
    rig.use_consumer_protocol()
    rig.register(registry, {"type": "record", "name": "Reading", "fields": SENSORS})
    rig.topic_settings["on_data_loss"] = "continue"
    rig.output["roll"] = {"age": "2s"}
    rig.settings["http"] = {"port": port}
    with ExitStack() as stack:
        scraper = stack.enter_context(prometheus(tmp_path / "prometheus", f"127.0.0.1:{port}"))
        yield Story(rig, registry, stack.enter_context(rig.running()), scraper)


def test_every_metric_panel_and_alert_shows_what_happens_to_a_real_service(story, monkeypatch):
    story.all_is_well()
    story.sensors_fail()
    story.a_producer_goes_wrong()
    story.the_registry_is_away_until_retention_strikes()
    story.the_store_fails()
    story.a_second_replica_takes_a_partition()
    story.it_stops()
    story.it_returns_with_a_join(monkeypatch)
    story.it_returns_to_maintain_a_dataset()
    story.it_returns_with_a_topic_that_is_missing()

    history = story.prometheus.history
    documented = re.findall(r"^\| `(headrace_\w+)` \| (\w+) \|", MANUAL, re.MULTILINE)
    metrics = [f"{name}_sum" if kind == "histogram" else name for name, kind in documented]
    stages = [
        f'headrace_stage_duration_seconds_sum{{stage="{each}"}}' for each in ("decode", "write", "commit")
    ]
    never_above_zero = [each for each in metrics + stages + QUERIES if not any(x > 0 for x in history(each))]
    # A truncation takes several brokers, so test_truncation.py checks its count. STUCK's value is the mean.
    assert never_above_zero == ["headrace_truncations_total", STUCK]

    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert all(label in labels for labels in story.prometheus.wait_for(f"last_over_time({selector}[1h])"))
    (group,) = story.prometheus.ask("rules")["groups"]
    assert len(group["rules"]) == len(RULES)
