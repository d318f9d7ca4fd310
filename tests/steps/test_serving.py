import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace.errors import ConfigError, HeadraceError
from tests.decode.support import prefixed, save
from tests.steps.support import SCHEMA, as_rows, impression, values

NO_BROKER = {"bootstrap.servers": "127.0.0.1:1"}


@pytest.fixture
def decoder(tmp_path):
    def make(settings=(), **options):
        topic = {"framing": "none", "schema": save(tmp_path, SCHEMA), **dict(settings)}
        return headrace.message_decoder({"kafka": NO_BROKER, "topics": {"ads": topic}}, "ads", **options)

    return make


def test_it_drops_no_row(decoder):
    settings = {
        "where": "code::int < 0",
        "sample": {"keep": 0.01},
        "features": {"add": {"h": "hour(shown_at)"}},
    }
    decode = decoder(settings, features=["id", "h", "user"], encode={"user": ["u2"]})
    served = decode(values([impression(1, code="no number"), impression(2)]))
    assert as_rows([served]) == [{"id": 1, "user": 0, "h": 13}, {"id": 2, "user": 1, "h": 14}]
    assert {name: each.shape for name, each in decode([]).items()} == dict.fromkeys(served, (0,))


def test_a_bad_message_raises_and_names_its_index(decoder):
    decode, [good] = decoder({"features": {"add": {"n": "code::int"}}}), values([impression(1)])
    for bad, words in [
        (good[:-3], "truncated"),
        (None, "tombstone"),
        (*values([impression(1, code="x")]), "features.add.n"),
        ("text", "expected bytes"),
    ]:
        with pytest.raises(HeadraceError, match=rf"values\[2\].*{words}"):
            decode([good, good, bad, good])
    with pytest.raises(ConfigError, match="in a list"):
        decode(good)
    assert decode(iter([bytearray(good)]))["n"].tolist() == [1]


def test_a_value_with_no_row_raises_so_that_rows_stay_beside_their_values(decoder):
    decode, good = decoder({"format": "json"}), json.dumps(impression(1)).encode()
    with pytest.raises(HeadraceError, match=r"values\[1\].*no row"):
        decode([good, b"[]", good])


def test_features_that_values_cannot_give_are_left_out(decoder):
    add = {"wait": '"kafka-offset" // id', "late": "wait > 3", "next": "id + 1"}
    settings = {
        "sample": {"keep": 0.5},
        "features": {"include": "id", "metadata": ["offset", "key"], "add": add},
    }
    assert list(decoder(settings)(values([impression(1)]))) == ["id", "next-present", "next"]
    for name in ("kafka-offset", "late", "sample-weight"):
        with pytest.raises(ConfigError, match=f"'{name}' cannot be served"):
            decoder(settings, features=["id", name])


def test_threads_and_pickled_copies_give_each_call_its_own_rows(decoder):
    decode = decoder({"features": {"add": {"twice": "id * 2"}}}, encode={"code": 1000})
    requests = [values(map(impression, range(first, first + 1 + first % 9))) for first in range(200)]
    alone = [as_rows([decode(each)]) for each in requests]
    assert [row["twice"] for row in alone[10]] == [20, 22]
    with ThreadPoolExecutor(6) as pool:
        assert [as_rows([each]) for each in pool.map(decode, requests)] == alone
    assert as_rows([pickle.loads(pickle.dumps(decode))(requests[8])]) == alone[8]


def test_it_takes_the_datasets_schema_and_not_the_registrys_latest(rig, registry):
    rig.use_registry(registry)
    rig.send([prefixed(rig.register(registry, SCHEMA), *values([impression(1)]))])
    rig.run_to_end()
    grown = SCHEMA | {"fields": [*SCHEMA["fields"], {"name": "extra", "type": "int"}]}
    newer = prefixed(rig.register(registry, grown), *values([impression(1, extra=3)], grown))
    decode = headrace.message_decoder(rig.settings | {"kafka": NO_BROKER}, rig.topic)
    assert as_rows([decode([newer])]) == as_rows(headrace.read_shards(rig.path))
    with pytest.raises(HeadraceError, match=r"values\[0\].*unknown-schema"):
        decode([prefixed(999, b"")])


def test_json_with_no_schema_needs_its_dataset(rig):
    rig.settings["topics"][rig.topic] = {"format": "json"}
    with pytest.raises(ConfigError, match="no dataset or registered schema"):
        headrace.message_decoder(rig.settings, rig.topic)
    rig.send([json.dumps({"id": 1, "price": 1.5}).encode()])
    rig.run_to_end()
    served = headrace.message_decoder(rig.settings, rig.topic, features="price")([b'{"price": 2}'])
    assert (served["price"].dtype, served["price"].tolist()) == ("float32", [2])
