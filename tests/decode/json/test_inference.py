"""Features that are inferred from a sample, and the keys that later messages add."""

import json
import logging
from datetime import datetime

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.config import load_config
from headrace.decode.advice import sample_warnings
from headrace.decode.json.inference import infer_schema
from headrace.decode.topic import SchemaOutgrown
from headrace.errors import Reason
from headrace.features.feature import LogicalType
from headrace.features.naming import MAX_FEATURES
from tests.decode.evolving import Evolving
from tests.decode.support import decode, decoder_for, exactly, messages, reasons, save

PLAIN = {"format": "json", "framing": "none"}


def texts(values):
    return [each if isinstance(each, bytes) else json.dumps(each).encode() for each in values]


def read(values, **config):
    return decode(messages(*texts(values)), **PLAIN | config)


def types(features):
    return {each.name: each.type_text.removesuffix(" or null") for each in features if not each.is_mask}


def evolve(first, later, **config):
    """The features come from the `first` messages alone."""
    pinned = decoder_for(messages(*texts(first)), **PLAIN | config).reader
    return Evolving(texts([*first, *later]), pinned=pinned, **PLAIN | config)


def one_at_a_time(first, later):
    versions = [decoder_for(messages(*texts(first)), **PLAIN).reader]
    for each in texts(later):
        run = Evolving([each], pinned=versions[-1], **PLAIN)
        assert not run.faults
        versions += run.versions[1:]
    return versions


@pytest.mark.parametrize(
    ("values", "expected", "stored"),
    [
        ([1, 2], "int64", [1, 2]),
        ([1, 2.5], "float32", [1.0, 2.5]),
        ([*[1] * 99, 0.5], "float32", [*[1.0] * 99, 0.5]),
        ([1, "2"], "int64", [1, 2]),
        (["1.5", 2], "float32", [1.5, 2.0]),
        (["1", "2"], "bytes", [b"1", b"2"]),
        ([1, 2**64], "float32", [1.0, 2.0**64]),
        ([True, False], "int64", [1, 0]),
        (["2026-01-31", "2026-02-01"], "bytes", [b"2026-01-31", b"2026-02-01"]),
        (["2026-02-30T00:00:00Z"], "bytes", [b"2026-02-30T00:00:00Z"]),
        ([[1], [], [2.5]], "float32[*]", [[1.0], [], [2.5]]),
        ([1, "a", [2]], "bytes", [b"1", b'"a"', b"[2]"]),
        ([7, "007"], "bytes", [b"7", b'"007"']),
    ],
)
def test_the_type_of_a_key(values, expected, stored):
    batch = read([{"x": each} for each in values] + [{}, {"x": None}]).batch

    assert types(batch.features) == {"x": expected}
    assert [row["x"] for row in batch.rows()][:-2] == stored
    assert [row["x-present"] for row in batch.rows()] == [True] * len(values) + [False] * 2


def test_rfc_3339_text_is_a_timestamp_only_with_the_marker(tmp_path):
    times = ["2026-01-31T12:00:00.250Z", "2026-01-31T12:00:00+01:00"]
    values = [{"at": each} for each in times]
    unmarked = {"properties": {"at": {"type": "string", "format": "date-time"}}}

    batch = read(values).batch

    assert batch.features["at"].logical_type == LogicalType.TIMESTAMP_MILLIS
    assert [row["at"] for row in batch.rows()] == [
        datetime.fromisoformat(t).timestamp() * 1000 for t in times
    ]
    assert types(read(values, schema=save(tmp_path, unmarked, "s.json")).batch.features) == {"at": "bytes"}


def test_arrays_of_objects_and_lines_are_rows():
    decoded = read([[{"a": 1}, {"a": 2}], b'{"a": 3}\n{"a": 4, "b": NaN}\n', b'\xef\xbb\xbf{"a": 5}'])

    assert types(decoded.batch.features) == {"a": "int64", "b": "float32"}
    assert [row["a"] for row in decoded.batch.rows()] == [1, 2, 3, 4, 5]


def test_ever_changing_keys_are_a_map_and_sparse_ones_are_fields():
    values = [
        {"scores": {f"u{n}": n / 2}, "event": {f"k{n % 30}": 1}, "id": n, f"r{n}": [n]} for n in range(200)
    ]

    batch = read(values).batch

    fields = {f"event.k{n}" for n in range(30)}
    assert (
        types(batch.features).keys()
        == {"scores.key", "scores.value", "id", "other.key", "other.value"} | fields
    )
    *_, last = batch.rows()
    assert (last["scores.key"], last["scores.value"], last["other.value"]) == ([b"u199"], [99.5], [b"[199]"])


def test_odd_messages_do_not_spoil_the_sample():
    good = [{"id": 2**60 + n, "name": "a"} for n in range(100)]
    bad = [b"junk", b"\xff", b"7", {"id": "none"}, {"id": 0.5}, {"name": {"a": 1}}, b"[" * 100_000]
    stray = {"id": 1, "x": {f"a{n}": {f"b{m}": m for m in range(30)} for n in range(30)}}
    huge = {"id": 2, "blob": "x" * 2**21}

    decoded = read([*bad, stray, huge, *good])

    assert types(decoded.batch.features) == {"id": "int64", "name": "bytes"}
    assert list(decoded.faults) == list(range(len(bad)))


def test_messages_that_show_no_field_give_no_schema():
    decoded = read([b"{", b"junk", b"more junk", b"5", {"a": None, "b": [], "c": {}}, {"a": [0] * 300_000}])

    assert len(decoded.faults) == 6
    assert "too large to infer" in decoded.faults[5].detail
    assert "no features can be inferred" in decoded.faults[4].detail


def test_keys_whose_features_would_clash_are_renamed():
    value = {"a.b": 1, "a": {"b": 2}, "x-present": 3, "x": 4, "x-y": 5, "kafka-offset": 6}

    (row,) = read([value], features={"metadata": "offset"}).batch.rows()

    expected = {"a_b": 1, "a.b": 2, "x_present": 3, "x": 4, "x-y": 5, "kafka_offset": 6, "kafka-offset": 100}
    assert {name: row[name] for name in expected} == expected


def test_the_limits_on_depth_and_features_hold():
    deep = b'{"a":' * 64 + b"1" + b"}" * 64
    wide = {f"k{n}": n for n in range(MAX_FEATURES)}

    assert not read([deep]).faults
    assert infer_schema([b'{"a":' + deep + b"}"]) is None
    assert len(infer_schema(texts([wide]))["properties"]) == MAX_FEATURES // 2


KEYS = st.sampled_from(["a", "b", "a.b", "a-present", "a-item", "a.key", "key", "", "value", "other", "1"])
SCALARS = st.sampled_from([None, True, 1, 2.5, 2**70, "3", "x", "2026-01-31T12:00:00Z"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=8
)
MESSAGES = st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=4)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(MESSAGES, MESSAGES)
def test_a_sample_reads_under_its_schema_file_and_later_keys_never_stop_it(tmp_path_factory, first, later):
    first = [*first, {"id": 1}]
    path = save(tmp_path_factory.mktemp("schema"), infer_schema(texts(first)), "s.json")

    inferred, named = read(first), read(first, schema=path)

    assert not inferred.faults
    assert exactly(named.batch.rows()) == exactly(inferred.batch.rows())
    assert set(reasons(evolve(first, later)).values()) <= {Reason.WRONG_TYPE}


def test_later_keys_are_added_together_also_inside_arrays():
    first = [{"id": 1, "lines": [{"n": 1}], "tags": [], "note": None}]
    later = [
        {"id": 2, "kg": 1, "lines": [{"n": 2, "sku": "a"}]},
        {"id": 3, "kg": 2.5, "tags": ["t"], "note": "n"},
    ]

    run = evolve(first, later)

    assert (len(run.versions), run.faults) == (2, {})
    assert [(row["kg-present"], row["kg"], row["lines.sku"], row["tags"]) for row in run.rows] == [
        (False, 0.0, [b""], []),
        (True, 1.0, [b"a"], []),
        (True, 2.5, [], [b"t"]),
    ]


def test_a_key_that_was_empty_is_added_when_it_has_a_value():
    run = evolve([{"id": 1}], [{"id": 2, "tags": [], "meta": {"a": None}}])
    assert len(run.versions) == 1

    with pytest.raises(SchemaOutgrown) as outgrown:
        run.decoder.decode(messages(b'{"tags": [1], "meta": {"a": 1}}'))
    assert types(outgrown.value.proposed.features).keys() == {"id", "tags", "meta.a"}


def test_a_later_null_item_adds_a_mask():
    run = evolve([{"x": [1]}], [{"x": [2, None]}])

    assert [row["x-item-present"] for row in run.rows] == [[True], [True, False]]


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("s.json", {"properties": {"id": {"type": "integer"}}, "required": ["id"]}),
        ("s.avsc", {"type": "record", "name": "R", "fields": [{"name": "id", "type": "long"}]}),
    ],
)
def test_a_configured_schema_grows_and_keeps_its_additions_on_restart(tmp_path, name, schema):
    config = PLAIN | {"schema": save(tmp_path, schema, name)}
    values = texts([{"id": 1}, {"id": 2, "a": {"x": 1}, "b": {"y": "z"}}, {"bad": 1}])

    run = Evolving(values, **config)
    again = Evolving(values, pinned=run.versions[-1], **config)

    assert list(run.faults) == [2]
    assert types(run.versions[-1].features) == {"id": "int64", "a.x": "int64", "b.y": "bytes"}
    assert again.versions == run.versions[-1:]


def test_the_branch_names_of_avros_json_encoding_are_not_keys(tmp_path):
    inner = {"type": "record", "name": "a.Inner", "fields": [{"name": "x", "type": "long"}]}
    schema = {"type": "record", "name": "R", "fields": [{"name": "u", "type": ["null", inner]}]}

    run = Evolving(texts([{"u": {"a.Inner": {"x": 1, "y": 2}}}]), schema=save(tmp_path, schema), **PLAIN)

    assert [(row["u.x"], row["u.y"]) for row in run.rows] == [(1, 2)]


def test_an_odd_message_adds_nothing_and_a_wide_change_is_added(caplog):
    wide = {f"k{n}": n for n in range(150)}
    with caplog.at_level(logging.WARNING):
        run = evolve([{"id": 1}], [{"id": 2} | wide])
    assert (len(run.versions), run.faults) == (1, {})
    assert "dropped: k0" in caplog.text

    with pytest.raises(SchemaOutgrown) as outgrown:
        run.decoder.decode(messages(*texts([{"id": 3} | wide])))
    assert len(types(outgrown.value.proposed.features)) == 151


def test_a_wrong_type_in_a_new_key_does_not_decide_its_type():
    run = evolve([{"id": 1}], [{"kg": "heavy"}, *[{"kg": 1.5}] * 9])

    assert (types(run.versions[-1].features)["kg"], list(run.faults)) == ("float32", [1])


def test_ever_changing_keys_met_later_become_a_map():
    later = [{"id": n, f"user{n}": "on"} for n in range(30)]

    together, apart = evolve([{"id": 0}], later), one_at_a_time([{"id": 0}], later)

    assert len(together.versions) == 2
    assert [row["other.key"] for row in together.rows[:2]] == [[], [b"user0"]]
    assert (len(apart), "other.key" in apart[-1].features) == (12, True)


def test_keys_past_the_feature_limit_are_dropped(monkeypatch, caplog):
    monkeypatch.setattr("headrace.decode.json.new_fields.MAX_FEATURES", 6)
    with caplog.at_level(logging.WARNING):
        run = evolve([{"id": 1}], [{"a": 1, "b": 2, "c": {"d": 3}, "e": 4}])

    assert (list(types(run.versions[-1].features)), run.faults) == (["id", "a", "b"], {})
    assert "dropped: c, e" in caplog.text


def test_without_evolve_later_keys_are_dropped(caplog):
    with caplog.at_level(logging.WARNING):
        run = evolve([{"id": 1}], [{"id": 2, "kg": 1}], evolve=False)

    assert (len(run.versions), run.faults) == (1, {})
    assert "`evolve` is off, and the reader schema lacks these written fields" in caplog.text


@pytest.mark.parametrize("number", [2.5, "2.5", 2**64])
def test_the_remedy_for_a_float_in_an_integer_field_works(number):
    first, later = [{"a": {"kg": 1}}], [{"a": {"kg": number}}]
    (fault,) = evolve(first, later).faults.values()

    remedied = evolve(first, later, **yaml.safe_load(fault.detail.split("`")[-2]))

    assert [row["a.kg"] for row in remedied.rows] == [1.0, float(number)]


def test_numbers_that_may_be_ids_get_a_warning_whose_remedy_works(tmp_path):
    values = [{"id": 2**64 - 1 - n * 2**58, "count": 16_777_217.0 * n} for n in range(9)]
    sample = messages(*texts(values))

    for_id, for_count = sample_warnings(decoder_for(sample, **PLAIN), sample)

    assert for_count.startswith("float32 moves count")
    schema = save(tmp_path, {"properties": {"id": json.loads(for_id.split("`")[1])}}, "s.json")
    assert next(read(values, schema=schema).batch.rows())["id"] == b"18446744073709551615"


@pytest.mark.parametrize("wrap", [lambda event: event, lambda event: {"schema": None, "payload": event}])
def test_change_events_without_a_schema(wrap):
    first = [{"op": "c", "before": None, "after": {"id": 1}}, {"op": "d", "before": {"id": 1}, "after": None}]
    later = [{"op": "u", "before": None, "after": {"id": 2, "kg": 0.5}, "ts_ms": 5}]

    run = evolve(list(map(wrap, first)), list(map(wrap, later)), envelope="debezium")

    assert types(run.versions[-1].features) == {"id": "int64", "kg": "float32", "cdc-op": "bytes"}
    assert [(row["id"], row["cdc-op"]) for row in run.rows] == [(1, b"c"), (1, b"d"), (2, b"u")]


def test_json_needs_no_framing_where_there_is_no_registry():
    topics = {"a": {"format": "json"}, "b": {"format": "example", "key": {"format": "json"}}}
    settings = {"kafka": {"bootstrap.servers": "localhost:9092"}, "topics": topics}

    plain = load_config(settings)
    framed = load_config(settings | {"schema_registry": {"url": "http://localhost:8081"}})

    assert [(each.topic("a").framing, each.topic("b").parts[1].framing) for each in (plain, framed)] == [
        ("none", "none"),
        ("confluent", "confluent"),
    ]


def test_a_number_is_no_time_where_times_are_text():
    run = evolve([{"at": "1970-01-01T00:00:01Z"}] * 3, [{"at": 1769860800}, {"at": "20260131"}])
    assert [row["at"] for row in run.rows] == [1000] * 3
    assert [fault.detail for fault in run.faults.values()] == ["at is not a time in RFC 3339"] * 2


def test_a_message_that_needs_a_mask_is_not_bad_for_its_neighbour():
    run = evolve([{"a": [1], "b": 1}] * 30, [{"a": [None], "b": 1.5}, {"a": [None], "b": 2}])
    assert (list(run.faults), run.rows[-1]["b"]) == ([30], 2)
