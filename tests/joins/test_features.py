"""What a joined dataset holds, and the settings that shape it."""

import pytest
import yaml
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.errors import ConfigError
from headrace.joins.inputs import InputDataset
from tests.decode.support import save
from tests.docs import examples
from tests.joins.shop import WITHIN_MS, click, customer, impression
from tests.steps.support import SHOWN_AT, as_rows


def send_a_day(shop, rows=200):
    """Every fourth impression is clicked."""
    shop.send_rows("impressions", [impression(id, id, user=id % 3) for id in range(rows)])
    shop.send_rows("clicks", [click(id, id + 5000) for id in range(0, rows, 4)], partition=2)
    shop.send_rows("customers", [customer(10, 0, -1), customer(11, 1, -1)])


def add_field(shop, role, **field):
    fields = [*shop.schemas[role]["fields"], {"name": "new", **field}]
    shop.schemas[role] = shop.schemas[role] | {"fields": fields}
    save(shop.folder, shop.schemas[role], f"{role}.avsc")


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_each_row_has_its_label_and_its_lookup(shop, file_format):
    shop.output["format"] = file_format
    shop.send_rows(
        "impressions", [impression(1, user=7), impression(2, 100, user=7), impression(3, request=None)]
    )
    shop.send_rows(
        "clicks", [click(1, WITHIN_MS), click(5, 9, request="r1"), click(2, 99), click(9, request=None)]
    )
    shop.send_rows("customers", [customer(1, 7, 50), customer(2, 7, 100), customer(3, 7, 101)])
    shop.run_to_end()
    names = "clicks", "clicks-count", "clicks.click", "customers.change", "customers.tags"
    assert {id: tuple(map(row.get, names)) for id, row in shop.joined().items()} == {
        1: (1, 2, 5, None, None),
        2: (0, 0, None, 2, ["t2"]),
        3: (0, 0, None, None, None),
    }
    assert shop.joined()[1]["clicks.at"].timestamp() == click(5, 9)["at"] / 1000


def test_a_label_keeps_the_features_that_give_it_away_out_of_the_inputs(shop):
    shop.join["features"] = {
        "add": {"delay": 'epoch("clicks.at" - "at")', "slow": "delay > 1", "odd": "id % 2"}
    }
    shop.join["sample"] = {"keep": 0.5, "where": "clicks = 0", "by": "id"}
    send_a_day(shop)
    shop.run_to_end()

    def inputs(**options):
        features, *_ = next(iter(headrace.read_shards(shop.path, label="clicks", **options)))
        return {name for name in features if not name.startswith("customers.") and "-present" not in name}

    assert inputs() == {"id", "request", "user", "at", "odd"}
    assert inputs(features=["id", "clicks.click", "delay"]) == {"id", "clicks.click", "delay"}


def test_negatives_are_sampled_and_the_weights_multiply(shop):
    shop.topics["impressions"]["sample"] = {"keep": 0.5, "by": "id"}
    shop.join |= {"sample": {"keep": 0.25, "where": "clicks = 0", "by": "id"}, "where": "id >= 100"}
    shop.join |= {"features": {"include": ["id", "clicks"]}, "folders": "day"}
    shop.join["splits"] = {"by": "id", "fractions": {"train": 0.5, "test": 0.5}}
    send_a_day(shop, 4100)
    shop.run_to_end()
    rows = shop.joined().values()
    assert {(row["clicks"], row["sample-weight"]) for row in rows} == {(1, 2), (0, 8)}
    assert sum(row["sample-weight"] for row in rows) == pytest.approx(4000, rel=0.12)
    assert sum(shop.skipped().values()) + len(rows) == shop.dataset("impressions").partitions[0].records
    assert len(shop.joined(split="train")) + len(shop.joined(split="test")) == len(rows)
    assert (shop.path / "data/train/date=2023-11-14").is_dir()


def test_overrides_apply_to_joined_features_and_serving_gives_the_same(shop):
    shop.topics["impressions"]["features"] = {"metadata": ["offset"], "add": {"hour": 'hour("at")'}}
    overrides = {
        "customers.change": {"fill": -1, "name": "tier"},
        "customers.tags": {"shape": [2], "fit": "last"},
    }
    shop.join["features"] = {"overrides": overrides, "add": {"mix": "tier + hour", "hit": "clicks > 0"}}
    shop.join["splits"] = {"by": "kafka-offset", "fractions": {"all": 1}}
    send_a_day(shop, 3)
    shop.run_to_end()
    encode = {"customers.tags": ["t11"]}
    stored = as_rows(headrace.read_shards(shop.path, encode=encode))
    assert [(row["tier"], row["customers.tags"], row["mix"]) for row in stored] == [
        (10, [0, 0], 32),
        (11, [1, 0], 33),
        (-1, [0, 0], 0),
    ]

    decode = headrace.message_decoder(shop.settings, "ctr", encode=encode)
    values = shop.values("impressions", [impression(id, id, user=id) for id in range(3)])
    newest = shop.values("customers", [customer(10, 0, -1), customer(11, 1, -1), None])
    served = as_rows([decode(values, lookups={"customers": newest})])
    unknown = ("clicks", "hit", "kafka-")
    assert served == [{name: row[name] for name in row if not name.startswith(unknown)} for row in stored]
    with pytest.raises(ConfigError, match="the features need customers"):
        decode(values)
    assert (
        headrace.message_decoder(shop.settings, "ctr", features="hour")(values)["hour"].tolist() == [22] * 3
    )


def test_a_join_serves_the_keys_of_a_map(shop):
    fields = {"id": "long", "request": "string", "user": "long", "at": SHOWN_AT}
    shop.use_schema_of("impressions", fields | {"flags": {"type": "map", "values": "long"}})
    shop.topics["impressions"]["features"] = {"overrides": {"flags": {"keys": ["ranker"]}}}
    rows = [impression(1, user=1, flags={"other": 1, "ranker": 7}), impression(2, user=1, flags={})]
    shop.send_rows("impressions", rows)
    shop.run_to_end()
    assert shop.column("flags.ranker") == {1: 7, 2: None}
    decode = headrace.message_decoder(shop.settings, "ctr", features="flags.ranker")
    assert decode(shop.values("impressions", rows))["flags.ranker"].tolist() == [7, 0]


def test_a_row_on_which_an_expression_fails_is_a_dead_letter(shop):
    shop.join["where"] = "if(id = 2, request, '1')::int = 1"
    send_a_day(shop, 4)
    shop.run_to_end()
    [letter] = shop.dead_letters()
    assert (letter["offset"], letter["reason"], list(shop.joined())) == (2, "failed-expression", [0, 1, 3])
    assert "impressions/data/" in letter["detail"]


@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_it_follows_inputs_that_gain_features(shop, file_format):
    shop.output["format"] = file_format
    send_a_day(shop, 1)
    shop.run_to_end()
    add_field(shop, "impressions", type="int", default=4)
    add_field(shop, "clicks", type="string", default="x")
    shop.send_rows("impressions", [impression(1, new=5)])
    shop.send_rows("clicks", [click(1, new="y")])
    shop.run_to_end()
    assert (shop.column("new"), shop.column("clicks.new")) == ({0: 4, 1: 5}, {0: None, 1: "y"})


def test_a_lookup_is_read_again_only_when_its_own_features_change(offline, monkeypatch):
    read, names = InputDataset.read, []
    monkeypatch.setattr(InputDataset, "read", lambda own, *rest: names.append(own.name) or read(own, *rest))
    offline.store("customers", [customer(5, 7, -1)])
    offline.store("impressions", [impression(0, user=7)])
    with offline.opened() as join:
        offline.take_steps(join)
        for id, (role, reads) in enumerate([("impressions", 1), ("customers", 2)], 1):
            add_field(offline, role, type="int", default=4)
            offline.restart()
            offline.store(role, [])
            offline.store("impressions", [impression(id, user=7, new=id)])
            offline.take_steps(join)
            assert names.count("customers") == reads
    assert offline.column("customers.change") == {0: 5, 1: 5, 2: 5}
    assert (offline.column("new"), offline.column("customers.new")[2]) == ({0: 4, 1: 1, 2: 2}, 4)


def test_a_debezium_delete_ends_a_lookup(shop):
    shop.use_schema_of("customers", {"change": "long", "id": "long", "op": "string", "at": SHOWN_AT})
    shop.topics["customers"]["features"] = {"overrides": {"op": {"name": "cdc-op"}}}
    shop.send_rows("customers", [customer(n, 1, 10 * n, op=op) for n, op in enumerate("cdc")])
    shop.send_rows("impressions", [impression(at, at, user=1) for at in (9, 10, 20)])
    shop.run_to_end()
    assert shop.column("customers.change") == {9: 0, 10: None, 20: 2}


def test_what_rows_were_joined_by_cannot_change(shop):
    send_a_day(shop, 1)
    shop.run_to_end()
    shop.join["labels"]["clicks"]["within"] = "1h"
    with pytest.raises(ConfigError, match=r"joins\.ctr: labels is .*new name"):
        shop.run_to_end()
    shop.settings["joins"] = {"ctr-1h": shop.join}
    shop.run_to_end()
    assert shop.column("clicks", "ctr-1h") == {0: 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "ok      ctr: it joins impressions to clicks and customers"),
        (
            {"labels": {"clicks": {"key": "reqest", "within": "5s"}}},
            "key: impressions has no feature 'reqest'; did",
        ),
        (
            {"lookups": {"customers": {"key": "user"}}},
            "lookups.customers.key: customers has no feature 'user'",
        ),
        (
            {"lookups": {"customers": {"key": {"request": "id"}}}},
            "is text in impressions and 'id' is an integer",
        ),
        ({"lookups": {"customers": {"key": {"request": "tags"}}}}, "outside any array"),
        ({"lookups": {"custmers": {"key": "id"}}}, "no topic or join 'custmers'; did you mean 'customers'"),
        ({"lookups": {"ctr": {"key": "id"}}}, "cycle: ctr reads ctr"),
        ({"sample": {"keep": 0.5}}, "joins.ctr.sample.by: a join sees only what is stored"),
        ({"where": "clicked"}, "joins.ctr.where: there is no feature 'clicked'; did you mean 'clicks'"),
        ({"features": {"overrides": {"at": {"name": "when"}}}}, "'at' is the rows' time"),
        (None, "the rows of 'clicks' have no stored time"),
    ],
)
def test_check_names_what_is_wrong(shop, change, words):
    if change is None:
        del shop.topics["clicks"]["time"]
    shop.join.update(change or {})
    result = CliRunner().invoke(app, ["check", str(shop.write_config())])
    assert words in f"{result.output} {result.exception}"
    assert (result.exit_code == 0) == (change == {})


def test_the_manuals_example(shop):
    [example] = map(yaml.safe_load, examples("docs/joins.md", "yaml"))
    assert all(settings.items() <= shop.topics[name].items() for name, settings in example["topics"].items())
    shop.settings["joins"] = example["joins"]
    send_a_day(shop)
    shop.run_to_end()
    labels = list(shop.column("clicks").values())
    assert labels.count(1) == 50 and 5 < labels.count(0) < 30
