import json

import pytest

from tests.cli.desk import Desk, headrace, record
from tests.decode.protobuf.protos import compiled, save_set
from tests.servers.registry_models import NO_SCHEMA, Confluent, Karapace

SCHEMA = record("Trip", id="int")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("headrace.produce.subject._RETRY_SECONDS", 0.01)


@pytest.mark.parametrize("command", ["produce", "demo"])
def test_a_registry_that_is_not_yet_the_primary_is_waited_for(broker, tmp_path, command):
    with Karapace() as karapace:
        karapace.refusals_left = 3
        desk = Desk(tmp_path, broker, registry=karapace)
        desk.use_schema(SCHEMA)
        if command == "produce":
            outcome = desk.produce(desk.write_lines([{"id": 1}]))
        else:
            outcome = headrace("demo", "--send-to", desk.config)
    assert (outcome.code, outcome.err, karapace.refusals_left) == (0, "", 0)


def test_the_wait_ends(desk, registry, monkeypatch):
    monkeypatch.setattr("headrace.produce.subject.OUTAGE_TIMEOUT_SECONDS", 0.05)
    desk.use_schema(SCHEMA)
    registry.status = 503
    outcome = desk.produce(desk.write_lines([{"id": 1}]))
    assert outcome.code == 1 and "HTTP 503" in outcome.err


def test_a_follower_that_does_not_show_a_new_schema_at_once(desk, registry, monkeypatch):
    answer, misses = registry.answer, [NO_SCHEMA] * 3
    monkeypatch.setattr(
        registry,
        "answer",
        lambda asked: misses.pop() if misses and "/versions" not in asked.target else answer(asked),
    )
    desk.use_schema(SCHEMA)
    assert desk.produce(desk.write_lines([{"id": 1}])).code == 0
    assert desk.values() == [b"\0\0\0\0\1\2"]


def test_the_id_is_that_of_the_schema_used_though_a_newer_one_has_come(desk, registry, monkeypatch):
    registry.register("events-value", json.dumps(SCHEMA))
    answer = registry.answer

    def answer_then_register(request):
        response = answer(request)
        registry.register("events-value", json.dumps(record("Trip", other="int")))
        return response

    monkeypatch.setattr(registry, "answer", answer_then_register)
    assert desk.produce(desk.write_lines([{"id": 1}])).code == 0
    assert desk.values() == [b"\0\0\0\0\1\2"]


def test_references_are_registered_in_the_subjects_context(broker, tmp_path):
    files = (
        compiled("message P { int32 x = 1; }", "p.proto"),
        compiled('import "p.proto"; message M { P p = 1; }'),
    )
    with Confluent() as confluent:
        desk = Desk(tmp_path, broker, registry=confluent)
        schema = str(save_set(tmp_path / "m.binpb", *files))
        desk.topic_settings.update(format="protobuf", schema=schema, subject=":.staging:events-value")
        assert desk.produce(desk.write_lines([{"p": {"x": 7}}])).code == 0
        assert [each["subject"] for each in confluent.versions] == [
            ":.staging:p.proto",
            ":.staging:events-value",
        ]
        assert desk.check().line("p.x") == "p.x int64 [] yes 7"


def test_rules_that_are_not_run_draw_a_warning(broker, tmp_path, caplog):
    with Confluent() as confluent:
        confluent.register("events-value", json.dumps(SCHEMA), ruleSet={"domainRules": [{"type": "ENCRYPT"}]})
        desk = Desk(tmp_path, broker, registry=confluent)
        assert desk.produce(desk.write_lines([{"id": 1}])).code == 0
    assert "`produce` runs none" in caplog.text
