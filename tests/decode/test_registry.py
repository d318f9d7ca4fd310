import json
import logging

import pytest

from headrace.decode import finder, writers
from headrace.decode.registry import Registry
from headrace.errors import AccessDenied, ConfigError, Outage
from tests.decode.avro.generate import encode, record
from tests.decode.support import decode, decoder_for, messages, prefixed, reasons, save
from tests.servers.registry import FaultyRegistry

OLD, NEW = record(id="int", debug="string"), record(zone=("string", "none"), id="long")


def sender(registry, schema, subject="events-value"):
    schema_id = registry.register(subject, json.dumps(schema))
    return lambda **row: prefixed(schema_id, encode(schema, row))


def test_versions_interleave_and_each_is_fetched_and_compiled_once(registry, caplog):
    old, new = sender(registry, OLD), sender(registry, NEW)
    decoder = decoder_for(None, registry)
    registry.requests.clear()
    for _ in range(3):
        decoded = decoder.decode(messages(old(id=1, debug="x"), new(id=2, zone="b"), old(id=3, debug="")))
    assert [(row["id"], row["zone"]) for row in decoded.batch.rows()] == [
        (1, b"none"),
        (2, b"b"),
        (3, b"none"),
    ]
    assert (len(registry.requests), decoder.compiles) == (2, 2)
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert len(warnings) == 1
    assert warnings[0].endswith("dropped: debug")


def test_with_no_subject_the_first_good_message_gives_the_reader(registry):
    old, new = sender(registry, OLD, "a"), sender(registry, NEW, "b")
    sent = messages(None, old(id=1, debug="x")[:-1], new(id=2, zone="b"))
    assert list(decode(sent, registry).batch.rows()) == [{"zone": b"b", "id": 2}]


def test_a_named_subject(registry):
    sender(registry, NEW, "fleet.Trip")
    assert decoder_for(None, registry, subject="fleet.Trip").layout.features.names == ["zone", "id"]
    with pytest.raises(ConfigError, match="subject: the registry has no 'trip'"):
        decoder_for(None, registry, subject="trip")


def test_references_may_be_transitive_and_shared(registry):
    def register(name, *uses, **fields):
        references = [{"name": each, "subject": each, "version": 1} for each in uses]
        return registry.register(name, json.dumps(record(name, **fields)), references=references)

    register("Point", x="int")
    register("Start", "Point", at="Point")
    register("End", "Point", at="Point")
    trip = register("Trip", "Start", "End", start="Start", end="End")
    decoded = decode(messages(prefixed(trip, b"\2\4")), registry)
    assert list(decoded.batch.rows()) == [{"start.at.x": 1, "end.at.x": 2}]


def test_an_unknown_id_is_asked_for_once(registry):
    new = sender(registry, NEW)
    decoder = decoder_for(None, registry)
    for _ in range(5):
        decoded = decoder.decode(messages(*[prefixed(99, b"")] * 100, new(id=1, zone="")))
    assert reasons(decoded) == dict.fromkeys(range(100), "unknown-schema")
    assert sum("/99" in request for request in registry.requests) == 1


def test_an_unknown_id_is_asked_for_again_later(registry, monkeypatch):
    monkeypatch.setattr(finder, "UNKNOWN_ID_SECONDS", 0)
    sender(registry, NEW)
    decoder, early = decoder_for(None, registry), messages(prefixed(2, b"\2\0"))
    assert reasons(decoder.decode(early)) == {0: "unknown-schema"}
    sender(registry, OLD, "other")
    assert decoder.decode(early).batch["id"].to_list() == [1]


def test_the_cache_of_plans_is_bounded(registry, monkeypatch):
    monkeypatch.setattr(writers, "_CACHE_BYTES", 4 * writers._LEAST_ENTRY_BYTES)
    sent = [sender(registry, record(id="int") | {"doc": str(n)})(id=n) for n in range(10)]
    decoder = decoder_for(None, registry)
    assert decoder.decode(messages(*sent)).batch["id"].to_list() == list(range(10))
    assert len(decoder.writers()) <= 4


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503, None])
def test_a_registry_in_trouble_never_makes_a_message_bad(registry, status):
    sent = messages(sender(registry, NEW)(id=1, zone=""))
    decoder = decoder_for(None, registry)
    registry.status = status
    if status is None:
        registry.stop()
    with pytest.raises(AccessDenied if status in (401, 403) else Outage):
        decoder.decode(sent)
    registry.status = None
    registry.start()
    assert decoder.decode(sent).batch["id"].to_list() == [1]


@pytest.mark.parametrize(
    "protect", [lambda r: r.require_basic("ml", "s3=cret"), lambda r: r.require_bearer("s3=cret")]
)
def test_credentials_over_tls(tmp_path, protect):
    with FaultyRegistry(tmp_path) as registry:
        protect(registry)
        assert decode(messages(sender(registry, NEW)(id=1, zone="")), registry).batch["id"].to_list() == [1]
        with pytest.raises(AccessDenied) as refusal:
            Registry(
                {key: value.replace("cret", "cret!") for key, value in registry.properties.items()}
            ).ping()
        assert "cret" not in str(refusal.value)
        with pytest.raises(Outage, match="CERTIFICATE"):
            Registry({"url": registry.url}).ping()


def test_a_writer_that_cannot_resolve_names_the_field(registry, tmp_path):
    wrong = sender(registry, record(id="string"))
    (fault,) = decode(messages(wrong(id="a")), registry, schema=save(tmp_path, NEW)).faults.values()
    assert fault.reason == "incompatible-schema"
    assert all(word in fault.detail for word in ("id", "string", "long"))


def test_an_inferred_enum_takes_new_symbols_and_a_configured_one_does_not(registry, tmp_path):
    def gear(*symbols):
        return record(gear={"type": "enum", "name": "Gear", "symbols": list(symbols)})

    sender(registry, gear("P", "D"))
    inferred = decoder_for(None, registry)
    configured = decoder_for(None, registry, schema=save(tmp_path, gear("P", "D")))
    newer = sender(registry, gear("R", "D", "P"))
    sent = messages(newer(gear="R"), newer(gear="D"))
    assert inferred.decode(sent).batch["gear"].to_list() == [b"R", b"D"]
    assert reasons(configured.decode(sent)) == {0: "incompatible-schema"}


def test_a_misspelt_property():
    with pytest.raises(ConfigError, match=r"did you mean 'basic\.auth\.user\.info'"):
        Registry({"url": "http://127.0.0.1:1", "basic.auth.userinfo": "a:b"})


@pytest.mark.parametrize(
    "response",
    [
        (200, {}),
        (200, None),
        (200, []),
        (200, "Welcome"),
        (200, {"schema": ""}),
        (200, {"schema": None}),
        (200, {"schema": '"int"', "references": [{"name": "A", "subject": "A"}]}),
        (404, {"message": "no route matched"}),
        (404, "Not Found"),
        (422, {"detail": "from a gateway"}),
    ],
    ids=str,
)
def test_an_answer_that_is_no_schema_is_an_outage_and_is_not_remembered(registry, response):
    sent = messages(sender(registry, NEW)(id=1, zone=""))
    decoder = decoder_for(None, registry)
    registry.overrides[""] = response
    with pytest.raises(Outage):
        decoder.decode(sent)
    with pytest.raises(Outage):
        decoder_for(None, registry)
    registry.overrides.clear()
    assert decoder.decode(sent).batch["id"].to_list() == [1]


def test_a_schema_that_the_registry_cannot_serve_is_not_called_unknown(registry):
    sent = messages(sender(registry, NEW)(id=1, zone=""))
    registry.overrides["/ids/"] = 422, {"error_code": 42201, "message": "Invalid schema"}
    (fault,) = decode(sent, registry).faults.values()
    assert fault.reason == "incompatible-schema" and "HTTP 422: Invalid schema" in fault.detail


def test_a_second_pipeline_asks_the_registry_for_nothing(registry):
    """Advice on the first batch makes one, where an outage would not be waited out."""
    sent = messages(sender(registry, NEW)(id=1, zone=""))
    decoder = decoder_for(None, registry)
    decoder.decode(sent)
    registry.stop()
    assert len(decoder.batch_decoder(decoder.reader).decode(sent).batch) == 1


def test_ping_tells_a_wrong_address_from_a_registry_that_words_its_404_plainly(registry):
    registry.overrides["/ids/"] = 404, {"error_code": 404, "message": "Not Found"}
    Registry(registry.properties).ping()
    with pytest.raises(ConfigError, match="no Confluent-compatible API"):
        Registry({"url": f"{registry.url}/elsewhere"}).ping()


def test_a_subject_that_may_not_be_read(registry, caplog):
    sent = messages(sender(registry, NEW)(id=1, zone=""))
    registry.overrides["/subjects"] = 403, {"error_code": 40301, "message": "Denied"}
    assert decode(sent, registry).batch["id"].to_list() == [1]
    assert "may not read the subject 'events-value', so the first good message" in caplog.text
    with pytest.raises(AccessDenied, match="may not read the subject 'events-value'; allow that, or set"):
        decode(sent, registry, subject="events-value")
