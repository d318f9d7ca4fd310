"""`fit`, `keys` and `dtype: timestamp`, against what plain Python makes of the same records."""

import json
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone

import pytest
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.text_format import Parse

import headrace
from headrace.config import TopicConfig
from headrace.decode.advice import sample_warnings
from headrace.decode.formats import typed_features
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError, Reason
from headrace.features.batch import Layout
from headrace.features.defaults import FeatureHistory, Upgrade
from headrace.features.evolve import extend
from headrace.features.feature import FeatureSet, LogicalType
from headrace.init.suggest import _times_in_text
from headrace.messages import Messages
from tests.decode.support import decode, decoder_for, messages, reasons, save
from tests.ingest.rig import Rig
from tests.steps.support import arrow, column, decoder, run, schema_of, values

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NOON, NOON_MS = "2026-01-01T12:00:00Z", 1_767_268_800_000


def array(items):
    return {"type": "array", "items": items}


def map_of(items):
    return {"type": "map", "values": items}


def record(name, **fields):
    return schema_of(fields) | {"name": name}


def overridden(folder, fields, rows, overrides, **features):
    return run(folder, rows, schema_of(fields), features={"overrides": overrides, **features})


def lists(decoded):
    return {name: each.to_list() for name, each in decoded.batch.columns().items()}


def fitted(items, size, fit, padding):
    kept = items[:size] if fit == "first" else items[-size:]
    return kept + [padding] * (size - len(kept))


def texts(*rows):
    return messages(*(json.dumps(row).encode() for row in rows))


def stored(reader):
    """As a dataset gives it back."""
    features = FeatureSet.from_json(json.loads(json.dumps(reader.features.to_json())))
    return replace(reader, features=features.with_logical_types(reader.time_units))


def upgraded(folder, before, rows, after, evolve=False):
    """Rows that were stored under one (schema, overrides), as they read under another."""
    old = decoder(folder, before[0], evolve=evolve, features={"overrides": before[1]})
    batch, pinned = old.decode(messages(*values(rows, before[0]))).batch, stored(old.reader)
    config = TopicConfig(
        framing="none", schema=save(folder, after[0]), evolve=evolve, features={"overrides": after[1]}
    )
    new = TopicDecoder("events", config, None).propose(pinned)
    features = extend(pinned.features, new.features, evolves=evolve, excluded=new.excluded)
    upgrade = Upgrade(batch.features, features, FeatureHistory([pinned.features, features]))
    return {
        name: each.to_list() for name, each in upgrade(batch.select(Layout(upgrade.needed))).columns().items()
    }


@pytest.mark.kernels
@pytest.mark.parametrize("fit", ["first", "last"])
def test_fit_pads_and_cuts_nested_arrays_and_records(tmp_path, fit):
    draw = random.Random(fit)

    def some(make):
        return [make() for _ in range(draw.randrange(6))]

    def jar():
        return {"label": draw.choice([None, "a", "bcd"]), "kg": draw.randrange(9), "seals": some(lambda: "x")}

    rows = [
        {"grid": draw.choice([None, some(lambda: some(lambda: draw.randrange(99)))]), "jars": some(jar)}
        for _ in range(200)
    ]
    fields = {
        "grid": ["null", array(array("int"))],
        "jars": array(record("Jar", label=["null", "string"], kg="double", seals=array("string"))),
    }
    overrides = {
        "grid": {"shape": [3, 2], "fit": fit, "fill": -1},
        "jars.label": {"shape": [2], "fit": fit},
        "jars.kg": {"fill": 0.5},
    }
    decoded = overridden(tmp_path, fields, rows, overrides)
    jars = [fitted(row["jars"], 2, fit, {"label": None, "kg": 0.5, "seals": []}) for row in rows]
    assert not decoded.faults
    assert lists(decoded) == {
        "grid-present": [row["grid"] is not None for row in rows],
        "grid": [
            [fitted(line, 2, fit, -1) for line in fitted(row["grid"] or [], 3, fit, [])] for row in rows
        ],
        "jars.label-present": [[jar["label"] is not None for jar in own] for own in jars],
        "jars.label": [[(jar["label"] or "").encode() for jar in own] for own in jars],
        "jars.kg": [[jar["kg"] for jar in own] for own in jars],
        "jars.seals": [[[b"x"] * len(jar["seals"]) for jar in own] for own in jars],
    }


def test_only_the_items_that_fit_keeps_are_checked(tmp_path):
    fields = {"stops": array(record("Stop", at="string", xy=array("long")))}
    good, odd = {"at": NOON, "xy": [1, 2]}, {"at": "never", "xy": [1]}
    rows = [
        {"stops": each} for each in ([odd, good, good], [good], [odd | {"at": NOON}], [odd | {"xy": [1, 2]}])
    ]
    overrides = {
        "stops.at": {"shape": [2], "fit": "last", "dtype": "timestamp"},
        "stops.xy": {"shape": [2, 2]},
    }
    decoded = overridden(tmp_path, fields, rows, overrides)
    assert lists(decoded) == {
        "stops.at": [[NOON_MS] * 2, [NOON_MS, 0]],
        "stops.xy": [[[1, 2]] * 2, [[1, 2], [0, 0]]],
    }
    assert reasons(decoded) == {2: Reason.WRONG_SHAPE, 3: Reason.WRONG_TYPE}
    assert "`fit: last`" in decoded.faults[2].detail


@pytest.mark.kernels
def test_keys_match_a_dict(tmp_path):
    draw, keys = random.Random(1), ["a", "ab", "value", "key", "é.x"]

    def some(make):
        return {key: make() for key in draw.sample([*keys, "b", "", "abc"], draw.randrange(6))}

    def row():
        return {
            "flags": some(lambda: draw.choice(["", "on"])),
            "counts": draw.choice([None, some(lambda: draw.choice([None, 0, 7]))]),
            "points": some(lambda: {"x": draw.randrange(9), "tags": ["t"] * draw.randrange(3)}),
            "steps": [some(lambda: [1] * draw.randrange(3)) for _ in range(draw.randrange(3))],
            "deep": some(lambda: some(lambda: draw.random() < 0.5)),
        }

    fields = {
        "flags": map_of("string"),
        "counts": ["null", map_of(["null", "int"])],
        "points": map_of(record("Point", x="long", tags=array("string"))),
        "steps": array(map_of(array("long"))),
        "deep": map_of(map_of("boolean")),
    }
    rows, overrides = [row() for _ in range(200)], {name: {"keys": keys} for name in [*fields, "deep.value"]}
    topic = decoder(tmp_path, schema_of(fields), features={"overrides": overrides})
    decoded = topic.decode(messages(*values(rows, schema_of(fields))))
    table = arrow(decoded).to_pydict()
    for key in keys:
        assert table.pop(f"flags.{key}") == [each["flags"].get(key) for each in rows]
        assert table.pop(f"counts.{key}") == [(each["counts"] or {}).get(key) for each in rows]
        assert table.pop(f"steps.{key}") == [[step.get(key) for step in each["steps"]] for each in rows]
        assert table.pop(f"deep.{key}-present") == [key in each["deep"] for each in rows]
        for field in ("x", "tags"):
            assert table.pop(f"points.{key}.{field}") == [
                each["points"].get(key, {}).get(field) for each in rows
            ]
        for inner in keys:
            assert table.pop(f"deep.{key}.{inner}") == [each["deep"].get(key, {}).get(inner) for each in rows]
    assert list(table) == ["counts-present"]
    again = stored(topic.reader)
    assert typed_features(again).logical_types == topic.reader.features.logical_types
    assert lists(topic.batch_decoder(again).decode(decoded.messages)) == lists(decoded)


def test_the_last_of_a_repeated_key_counts(tmp_path):
    topic = decoder(tmp_path, schema_of({"m": map_of("int")}), features={"overrides": {"m": {"keys": "a"}}})
    assert lists(topic.decode(messages(b"\x04\x02a\x02\x02a\x04\x00"))) == {"m.a-present": [True], "m.a": [2]}


def test_other_settings_name_the_keys(tmp_path):
    fields = {
        "m": map_of("double"),
        "at": map_of("string"),
        "v": map_of(array("long")),
        "bot": map_of("boolean"),
    }
    rows = [
        {"m": {"a": 0.1, "b": 0.5}, "at": {"shown": NOON}, "v": {"x": [1, 2, 3]}, "bot": {}},
        {"m": {}, "at": {}, "v": {}, "bot": {"is": False}},
        {"m": {}, "at": {}, "v": {}, "bot": {"is": True}},
    ]
    overrides = {
        "m": {"keys": ["a", "b"], "fill": -1, "name": "n"},
        "m.a": {"dtype": "float64", "name": "first"},
        "at": {"keys": ["shown"], "dtype": "timestamp"},
        "v": {"keys": ["x"]},
        "v.x": {"shape": [2], "fit": "last"},
        "bot": {"keys": ["is"]},
    }
    features = {"overrides": overrides, "exclude": ["bot"], "add": {"hour": 'hour("at.shown")'}}
    topic = decoder(
        tmp_path, schema_of(fields), features=features, where='"bot.is" is not true', time="at.shown"
    )
    decoded = topic.decode(sent := messages(*values(rows, schema_of(fields))))
    expected = {
        "first": [0.1, -1],
        "n.b": [0.5, -1],
        "at.shown": [NOON_MS, 0],
        "v.x": [[2, 3], [0, 0]],
        "hour": [12, 0],
    }
    assert lists(decoded) == expected | {f"{name}-present": [True, False] for name in expected}
    assert decoded.times_ms().tolist() == [NOON_MS, 5001]
    assert sample_warnings(topic, sent) == []


@pytest.mark.parametrize(
    ("globs", "names"),
    [
        ({"include": ["p"]}, ["p.a.x", "p.a.y", "p.b.x", "p.b.y"]),
        ({"include": ["id", "p.a.*"]}, ["id", "p.a.x", "p.a.y"]),
        ({"exclude": ["p.value.y"]}, ["id", "p.a.x", "p.b.x"]),
    ],
)
def test_include_and_exclude_choose_among_keys(tmp_path, globs, names):
    schema = schema_of({"id": "long", "p": map_of(record("P", x="long", y="long"))})
    topic = decoder(tmp_path, schema, features={"overrides": {"p": {"keys": ["a", "b"]}}, **globs})
    assert [each.name for each in topic.reader.features if not each.is_mask] == names


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"id": {"keys": ["a"]}}, r"overrides.id.keys: id is int64, and not a map"),
        ({"r": {"keys": ["x"]}}, r"overrides.r.keys: r is a record, and not a map"),
        ({"mm": {"keys": ["a"]}}, r"there is no map 'mm'"),
        ({"m": {"keys": ["a", "a-present"]}}, r"overrides.m.keys: .* would both be"),
        ({"m": {"keys": ["a"], "fill": 1}}, r"overrides.m: its values have several features"),
        ({"m": {"keys": ["a"]}, "m.key": {"name": "k"}}, r"there is no feature 'm.key'"),
        ({"id": {"dtype": "timestamp"}}, r"overrides.id.dtype: only text can"),
        (
            {"r.x": {"shape": [1], "fit": "first"}, "r.y": {"shape": [1], "fit": "last"}},
            r"r.y.fit: another override",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, features, message):
    fields = {"id": "long", "m": map_of(["long", "string"]), "r": array(record("R", x="long", y="long"))}
    fields["m"] = map_of(["null", record("V", x="long")]) if "would both" not in message else map_of("long")
    with pytest.raises(ConfigError, match=rf"^topics\.events\.features.*{message}"):
        decoder(tmp_path, schema_of(fields), features={"overrides": features})


def test_keys_that_are_all_left_out_are_a_mistake(tmp_path):
    with pytest.raises(ConfigError, match=r"leaves them all out. Keep `m\.\*`"):
        overridden(tmp_path, {"id": "long", "m": map_of("long")}, [], {"m": {"keys": ["a"]}}, include=["id"])


@pytest.mark.kernels
def test_timestamps_match_datetime(tmp_path):
    draw, written, expected = random.Random(2), [], []
    for _ in range(500):
        zone = timezone(timedelta(minutes=draw.choice([0, 120, -570])))
        time = (EPOCH + timedelta(microseconds=draw.randrange(-(10**16), 10**17))).astimezone(zone)
        offset = draw.choice(
            [f"{time:%z}", time.isoformat()[-6:], *([] if time.utcoffset() else ["Z", "z", ""])]
        )
        fraction = draw.choice(["", "." + f"{time:%f}0123456"[: draw.randrange(1, 13)]])
        written.append(text := f"{time:%Y-%m-%d}{draw.choice('Tt ')}{time:%H:%M:%S}{fraction}{offset}")
        read = datetime.fromisoformat(text.upper())
        expected.append((read.replace(tzinfo=read.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1))
    written += ["2026-01-01", "2025-12-31T23:59:60Z", None]
    bad = ["", "secret", "2026-02-30", "2026-01-01T25:00:00Z", "1767268800", "infinity", f"{NOON} "]
    rows = [{"at": each} for each in written + bad]
    decoded = overridden(tmp_path, {"at": ["null", "string"]}, rows, {"at": {"dtype": "timestamp"}})
    midnight = NOON_MS - 12 * 3_600_000
    assert lists(decoded)["at"] == [*expected, midnight, midnight, 0]
    assert column(decoded, "at")[-2:] == [datetime(2026, 1, 1, tzinfo=UTC), None]
    assert list(decoded.faults) == list(range(len(written), len(rows)))
    assert {(each.reason, each.detail) for each in decoded.faults.values()} == {
        (Reason.WRONG_TYPE, "at is not a time in RFC 3339")
    }


def test_keys_of_messages_and_headers(tmp_path):
    key_schema = record("Key", ids=array("long"), tags=map_of("string"))
    overrides = {
        "kafka-key.ids": {"shape": [2], "fit": "first", "fill": 9},
        "kafka-key.tags": {"keys": ["at"], "dtype": "timestamp"},
        "kafka-header.ce_time": {"dtype": "timestamp", "name": "sent"},
    }
    key = {"format": "avro", "schema": save(tmp_path, key_schema, "key.avsc")}
    topic = decoder(
        tmp_path,
        "long",
        key=key,
        features={"overrides": overrides, "headers": ["ce_time"], "metadata": ["offset"]},
    )
    keys = [*values([{"ids": [1], "tags": {"at": NOON}}], key_schema), None, None]
    headers = [None, [("ce_time", NOON.encode())], [("ce_time", b"soon")]]
    decoded = topic.decode(Messages.of([b"\x02"] * 3, keys=keys, headers=headers, offsets=range(3)))
    found = lists(decoded)
    assert (found["kafka-key.ids"], found["kafka-key.tags.at"]) == ([[1, 9], [9, 9]], [NOON_MS, 0])
    assert (found["sent"], found["sent-present"], found["kafka-offset"]) == (
        [0, NOON_MS],
        [False, True],
        [0, 1],
    )
    assert reasons(decoded) == {2: Reason.WRONG_TYPE}
    untyped = replace(topic.reader, features=topic.reader.features.with_logical_types({}))
    assert set(typed_features(untyped).logical_types.values()) == {LogicalType.TIMESTAMP_MILLIS}


def test_added_features_take_overrides(tmp_path):
    add = {"tail": "xs", "pair": "xs", "day": "text || '-01-01'"}
    overrides = {
        "tail": {"shape": [3], "fit": "last", "fill": -1, "dtype": "float32"},
        "pair": {"shape": [2]},
        "day": {"dtype": "timestamp"},
    }
    rows = [
        {"xs": [1, 2], "text": "1970"},
        {"xs": [1], "text": "1970"},
        {"xs": None, "text": None},
        {"xs": [1, 2], "text": "?"},
    ]
    decoded = overridden(
        tmp_path, {"xs": ["null", array("long")], "text": ["null", "string"]}, rows, overrides, add=add
    )
    assert reasons(decoded) == {1: Reason.WRONG_SHAPE, 3: Reason.WRONG_TYPE}
    assert (lists(decoded)["tail"], lists(decoded)["pair"]) == ([[1, 2, -1], [-1] * 3], [[1, 2], [0, 0]])
    assert column(decoded, "day") == [EPOCH, None]


def test_protobuf_maps_with_any_kind_of_key(tmp_path):
    kinds = {"small": "SINT32", "large": "UINT64", "truth": "BOOL"}
    described = "".join(
        f"""field {{name: "{name}" number: {i} label: LABEL_REPEATED type_name: "{name.title()}Entry"}}
        nested_type {{name: "{name.title()}Entry" options {{map_entry: true}}
          field {{name: "key" number: 1 type: TYPE_{kind}}}
          field {{name: "value" number: 2 type: TYPE_UINT64}}}}"""
        for i, (name, kind) in enumerate(kinds.items(), 1)
    )
    files = Parse(
        f'file {{name: "m" syntax: "proto3" message_type {{name: "M" {described}}}}}', FileDescriptorSet()
    )
    (tmp_path / "m.desc").write_bytes(files.SerializeToString())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(files.file[0])
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName("M"))
    sent = message(small={-1: 2**63, 0: 0}, large={2**64 - 1: 5}, truth={True: 6}).SerializeToString()
    overrides = {
        "small": {"keys": [-1, 0, 1]},
        "small.-1": {"dtype": "float64"},
        "large": {"keys": [2**64 - 1]},
        "truth": {"keys": ["true", "false"]},
    }
    settings = {"format": "protobuf", "framing": "none", "schema": tmp_path / "m.desc"}
    decoded = decode(messages(sent), features={"overrides": overrides}, **settings)
    assert list(arrow(decoded).to_pylist()[0].values()) == [2.0**63, 0, None, 5, 6, None]
    with pytest.raises(ConfigError, match="keys are 64-bit integers, and 'x' is not one"):
        decoder_for(features={"overrides": {"small": {"keys": ["x"]}}}, **settings)


def test_examples_are_not_stored_as_they_came(tmp_path):
    (tmp_path / "keys.yaml").write_text("a: int64[*]\n")
    example = bytes.fromhex("0a0e0a0c0a016112071a050a03010203")  # {a: [1, 2, 3]}
    features = {"overrides": {"a": {"shape": [2], "fit": "last"}}}
    decoded = decode(messages(example), format="example", schema=tmp_path / "keys.yaml", features=features)
    assert lists(decoded) == {"a": [[2, 3]]} and decoded.batch.originals is None


def test_json_without_a_schema():
    sample = texts(
        {"flags": {"ranker": "a", "other": "b"}, "mixed": {"n": 1, "s": "x"}, "at": NOON, "xs": [1, 2]}
    )
    overrides = {
        "flags": {"keys": ["ranker", "rare"]},
        "mixed": {"keys": ["n"], "fill": -1},
        "at": {"dtype": "timestamp"},
        "xs": {"shape": [1], "fit": "last"},
    }
    topic = decoder_for(sample, format="json", framing="none", features={"overrides": overrides})
    found = lists(topic.decode(texts({"flags": {"rare": "r"}, "at": "1970-01-02", "xs": [3, 4]})))
    assert {name: each for name, (each,) in found.items() if "-present" not in name} == {
        "flags.ranker": b"",
        "flags.rare": b"r",
        "mixed.n": -1,
        "at": 86_400_000,
        "xs": [4],
    }
    with pytest.raises(ConfigError, match="mixed is a record with no field 'rare'"):
        decoder_for(
            sample, format="json", framing="none", features={"overrides": {"mixed": {"keys": ["n", "rare"]}}}
        )
    later = TopicConfig(
        format="json",
        framing="none",
        evolve=True,
        features={"overrides": overrides | {"mixed": {"keys": ["n", "rare"], "fill": -1}}},
    )
    waiting = TopicDecoder("events", later, None)
    assert waiting.unmatched(waiting.propose(stored(topic.reader))) == ["mixed.rare"]


def test_under_an_envelope(tmp_path):
    row = record("Value", m=map_of("string"), xs=array("double"))
    event = record(
        "Envelope",
        before=["null", row],
        after=["null", "Value"],
        op="string",
        source=record("Source", db="string"),
    )
    events = [{"before": None, "after": {"m": {"at": NOON}, "xs": [1.5]}, "op": "c", "source": {"db": "d"}}]
    overrides = {"m": {"keys": ["at"], "dtype": "timestamp"}, "xs": {"shape": [2], "fit": "first"}}
    decoded = run(tmp_path, events, event, envelope="debezium", features={"overrides": overrides})
    assert lists(decoded) == {"m.at-present": [True], "m.at": [NOON_MS], "xs": [[1.5, 0]], "cdc-op": [b"c"]}


def test_keys_come_and_go_in_a_dataset(tmp_path):
    schema, rows = schema_of({"id": "long", "m": map_of("long")}), [{"id": 1, "m": {"a": 1, "b": 2, "c": 3}}]
    before, after = {"m": {"keys": ["a", "b"]}}, {"m": {"keys": ["b", "c"]}, "m.c": {"fill": -1}}
    assert upgraded(tmp_path, (schema, before), rows, (schema, after)) == {
        "id": [1],
        "m.b-present": [True],
        "m.b": [2],
        "m.c-present": [False],
        "m.c": [-1],
    }
    assert upgraded(tmp_path, (schema, {}), rows, (schema, {"m": {"keys": ["a"]}})) == {
        "id": [1],
        "m.a-present": [False],
        "m.a": [0],
    }


def test_a_field_is_added_to_the_values_of_a_map_in_an_array(tmp_path):
    point = record("Point", x="long")
    wider = point | {"fields": [*point["fields"], {"name": "y", "type": "long", "default": 7}]}
    old, new = (schema_of({"m": array(map_of(each))}) for each in (point, wider))
    rows = [{"m": [{"a": {"x": 1}}, {"b": {"x": 2}}]}]
    found = upgraded(
        tmp_path, (old, {"m": {"keys": ["a"]}}), rows, (new, {"m": {"keys": ["a", "b"]}}), evolve=True
    )
    assert (found["m.a.y"], found["m.b.y"], found["m.b-present"]) == ([[7, 0]], [[0, 0]], [[False, False]])


def test_defaults_of_added_fields_are_overridden_too(tmp_path):
    old = schema_of({"id": "long"})
    added = {
        "long": (array("long"), [1, 2, 3]),
        "short": (array(["long", "null"]), [4]),
        "at": ("string", NOON),
        "none": (["null", "string"], None),
    }
    new = old | {
        "fields": old["fields"] + [{"name": k, "type": t, "default": d} for k, (t, d) in added.items()]
    }
    fit, time = {"shape": [2], "fit": "last", "fill": -1}, {"dtype": "timestamp"}
    found = upgraded(
        tmp_path, (old, {}), [{"id": 1}], (new, {"long": fit, "short": fit, "at": time, "none": time})
    )
    assert found == {
        "id": [1],
        "long": [[2, 3]],
        "short-item-present": [[True, False]],
        "short": [[4, -1]],
        "at": [NOON_MS],
        "none-present": [False],
        "none": [0],
    }


def test_init_suggests_timestamps_for_text_that_is_always_a_time(tmp_path):
    rows = [{"at": NOON, "note": NOON, "never": None}, {"at": None, "note": "x", "never": None}]
    schema = schema_of(dict.fromkeys(rows[0], ("null", "string")))
    assert _times_in_text(run(tmp_path, rows, json.loads(json.dumps(schema))).batch) == ["at"]


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_through_the_service_and_a_change_of_keys(broker, topic, tmp_path, format):
    broker.create_topic(topic, 1)
    rig = Rig(broker, topic, tmp_path)
    schema = schema_of({"id": "long", "recent": array("long"), "flags": map_of("string"), "at": "string"})
    overrides = {"recent": {"shape": [2], "fit": "last", "fill": -1}, "at": {"dtype": "timestamp"}}
    rig.output["format"] = format
    rig.topic_settings |= {"schema": str(save(tmp_path, schema)), "features": {"overrides": overrides}}
    for id, keys in enumerate([["a", "b"], ["b", "c"]]):
        overrides["flags"] = {"keys": keys}
        row = {"id": id, "recent": [1, 2, 3] if id else [1], "flags": {"b": "x", "c": "y"}, "at": NOON}
        rig.send(values([row], schema))
        rig.run_to_end()
    noon = datetime.fromisoformat(NOON)
    expected = [
        {"id": 0, "recent": [1, -1], "flags.b": "x", "flags.c": None, "at": noon},
        {"id": 1, "recent": [2, 3], "flags.b": "x", "flags.c": "y", "at": noon},
    ]
    assert headrace.read_shards(rig.path).to_arrow().read_all().to_pylist() == expected
    live = headrace.read_kafka(rig.settings, topic).to_arrow().read_all()
    assert live.to_pylist() == [expected[0] | {"flags.c": "y"}, expected[1]]
    if format == "tfrecord":
        (batch,) = headrace.shard_dataset(rig.path).as_numpy_iterator()
        found = {name: batch[name][batch["id"].argsort()].tolist() for name in ("recent", "flags.c", "at")}
        assert found == {"recent": [[1, -1], [2, 3]], "flags.c": [b"", b"y"], "at": [NOON_MS] * 2}
