"""Row steps in the service and in the live readers."""

import random

import pytest
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.errors import ConfigError, HeadraceError
from headrace.shards.dataset import Dataset
from tests.ingest.rig import BAD, encode
from tests.steps.support import FIELDS, NOON_MS, as_rows, impression, schema_of, use_impressions, values

ADDS = {
    "hour": "hour(shown_at)",
    "cheap": "price < 20",
    "log_price": "ln(1 + price)",
    "name": "upper(user) || '-' || \"place.country\"",
    "number": "code::int",
    "odd": "list_filter(recent, lambda x: x % 2 = 1)",
    "day": "shown_at::date",
}
WHERES = {
    "not is_bot": lambda row: not row["is_bot"],
    "user <> 'u1'": lambda row: row["user"] not in (None, "u1"),
}
OVERRIDES = {
    "recent": {"shape": [3], "fit": "last"},
    "user": {"fill": "nobody"},
    "price": {"dtype": "float64"},
}


def random_row(generator, id):
    return impression(
        id,
        user=generator.choice([None, "u1", "u2", "ü3", ""]),
        shown_at=generator.choice([None, NOON_MS + generator.randrange(10**9)]),
        is_bot=generator.random() < 0.3,
        price=generator.uniform(0, 50),
        code=generator.choices([str(id), "none"], [9, 1])[0],
        recent=[generator.randrange(9) for _ in range(generator.randrange(6))],
    )


def some(generator, choices):
    return dict(generator.sample(list(choices.items()), generator.randrange(1, len(choices))))


@pytest.mark.parametrize("seed", range(6))
def test_the_service_the_live_reader_and_serving_give_the_same_rows(rig, seed):
    generator = random.Random(seed)
    add, (where, holds) = some(generator, ADDS), generator.choice(list(WHERES.items()))
    sample = {"keep": 0.5, "where": "id % 3 > 0", "by": generator.choice(["id", "kafka-offset"])}
    use_impressions(
        rig, where=where, sample=sample, features={"add": add, "overrides": some(generator, OVERRIDES)}
    )
    rig.output |= {"format": ["tfrecord", "parquet"][seed % 2], "roll": {"records": 40}}
    rows = [random_row(generator, id) for id in range(300)]
    rig.send([*values(rows), BAD, None])
    rig.run_to_end()

    encoding = {"user": ["u2", "ü3"], "recent": 5}
    stored = as_rows(headrace.read_shards(rig.path, encode=encoding))
    assert as_rows(headrace.read_kafka(rig.settings, rig.topic, encode=encoding, batch_size=7)) == stored
    decode = headrace.message_decoder(rig.settings, rig.topic, encode=encoding)
    served = as_rows([decode(values(rows[row["id"]] for row in stored))])
    assert served == [{name: each for name, each in row.items() if name != "sample-weight"} for row in stored]

    good = [row for row in rows if "number" not in add or row["code"] != "none"]
    passing = [row["id"] for row in good if holds(row)]
    assert {id for id in passing if id % 3 == 0} < {row["id"] for row in stored} < set(passing)
    skipped = {"where": len(good) - len(passing), "sample": len(passing) - len(stored), "tombstones": 1}
    assert rig.summary().skipped == skipped
    assert len(rig.dead_letters()) == 1 + len(rows) - len(good)


def test_a_live_reader_resumes_exactly_past_dropped_rows(rig):
    use_impressions(rig, where="id % 10 < 3 and id not between 40 and 150", sample={"keep": 0.7})
    rig.send(values(map(impression, range(300))))
    whole = as_rows(headrace.read_kafka(rig.settings, rig.topic, batch_size=5))
    for taken in (1, 2, 5):
        first, second = (headrace.read_kafka(rig.settings, rig.topic, batch_size=5) for _ in range(2))
        before = as_rows(batch for _, batch in zip(range(taken), first, strict=False))
        second.load_state_dict(state := first.state_dict())
        assert before + as_rows(second) == whole
    rig.topic_settings["where"] = "id > 0"
    with pytest.raises(ConfigError, match="where"):
        headrace.read_kafka(rig.settings, rig.topic, batch_size=5).load_state_dict(state)


def test_dropped_rows_are_committed_and_shown(rig):
    use_impressions(rig, where="not is_bot", features={"add": {"hour": "hour(shown_at)"}})
    rig.send(values(impression(id, is_bot=True) for id in range(1500)))
    running = rig.run_to_end()
    assert running.metric("dropped_rows_total", step="where") == rig.summary().next_offset == 1500
    [topic] = running.service.monitor.status()["topics"]
    assert [(each["name"], each["rows"]) for each in topic["steps"]] == [("where", 1500)]

    rig.send(values(impression(id, is_bot=id % 4 == 0) for id in range(100)), partition=1)
    rig.run_to_end()
    shown = CliRunner().invoke(app, ["inspect", str(rig.path)]).output
    assert "Dropped: 1,525 rows by `where`" in shown and "hour(shown_at)" in shown
    checked = CliRunner().invoke(app, ["check", str(rig.write_config())])
    assert "keeps 75 of 300 sampled rows (25%): `where` drops 225" in checked.output
    assert any(line.split()[:2] == ["hour", "int64"] for line in checked.output.splitlines())
    assert checked.exit_code == 0


def test_a_changed_step_makes_a_new_version(rig):
    use_impressions(rig)
    changes = [
        {},
        {"where": "id > 0"},
        {},
        {"where": "id > 1"},
        {"features": {"add": {"twice": "id * 2"}}, "sample": {"keep": 0.5, "where": "false"}},
        {"features": {"add": {"twice": "id + id + 1"}}, "sample": None},
    ]
    for id, change in enumerate(changes, 10):
        rig.topic_settings.update(change)
        rig.send(values([impression(id)]))
        rig.run_to_end()
    assert [shard.features_version for shard in Dataset(rig.path).shards()] == [0, 1, 1, 2, 3, 4]
    table = headrace.read_shards(rig.path).to_arrow().read_all()
    assert table["twice"].to_pylist() == [None] * 4 + [28, 31]
    assert table["sample-weight"].to_pylist() == [1] * 6

    rig.topic_settings["features"] = {"add": {"twice": "shown_at"}}
    with pytest.raises(ConfigError, match="'twice' is int64 in the dataset and would become timestamp"):
        rig.run_to_end()
    rig.topic_settings["features"] = {"add": {"other": "id > 0"}}
    rig.run_to_end()
    assert {"twice", "other"}.intersection(Dataset(rig.path).features.names) == {"other"}


def test_steps_go_on_as_the_schema_evolves(rig, registry):
    rig.use_registry(registry)
    rig.topic_settings.update(
        evolve=True, where="not is_bot", features={"add": {"n": "len(code)"}, "exclude": "code"}
    )
    grown = schema_of(FIELDS | {"code": ["null", "string"], "extra": "int"})
    for id, (schema, fields) in enumerate([(schema_of(FIELDS), {}), (grown, {"code": None, "extra": 4})]):
        schema_id = rig.register(registry, schema)
        rig.send([encode(impression(id, is_bot=each, **fields), schema, schema_id) for each in (True, False)])
        rig.run_to_end()
    table = headrace.read_shards(rig.path, features=["n", "extra"]).to_arrow().read_all()
    assert table.to_pylist() == [{"extra": None, "n": 1}, {"extra": 4, "n": None}]


def test_an_added_feature_keeps_its_name_when_a_writer_takes_it(rig, registry):
    rig.use_registry(registry)
    rig.topic_settings.update(evolve=True, features={"add": {"n": "id + 1"}})
    for id, (schema, fields) in enumerate([(FIELDS, {}), (FIELDS | {"n": ["null", "string"]}, {"n": "x"})]):
        schema_id = rig.register(registry, schema_of(schema))
        rig.send([encode(impression(id, **fields), schema_of(schema), schema_id)])
        rig.run_to_end()
    assert [row["n"] for row in as_rows(headrace.read_shards(rig.path))] == [1, 2]


def test_an_expression_that_fails_on_every_message_commits_nothing(rig):
    use_impressions(rig, where="user::int > 0")
    rig.send(values(map(impression, range(1000))))
    with pytest.raises(HeadraceError, match=r"none is good.*failed-expression: where fails.*try\(...\)$"):
        rig.run_to_end()
