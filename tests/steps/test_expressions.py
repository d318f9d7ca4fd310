import json
import subprocess
import sys
from datetime import UTC, date, datetime, time

import pytest

from headrace.errors import ConfigError, Reason
from tests.decode.support import decode, messages, save
from tests.steps.support import SCHEMA, arrow, column, decoder, impression, run, schema_of

ROWS = [impression(1), impression(2, user=None, shown_at=None, recent=[])]


@pytest.mark.parametrize(
    ("sql", "type_text", "expected"),
    [
        ("hour(shown_at)", "int64", [13, None]),
        ("hour(shown_at AT TIME ZONE 'Asia/Tokyo')", "int64", [22, None]),
        ("price * 3", "float32", [1.5, 3]),
        ("(18446744073709551614 + id % 2)::ubigint", "int64", [-1, -2]),
        ("1.25", "float32", [1.25, 1.25]),
        ("ID > 1", "int64", [False, True]),
        ('upper(user) || "place.country"', "bytes", ["U1US", None]),
        ("code.reverse()", "bytes", ["1", "2"]),
        ('"user-present"', "int64", [True, False]),
        ("encode(code)", "bytes", [b"1", b"2"]),
        ("shown_at::date", "int64", [date(2026, 1, 1), None]),
        ("time '10:00'", "int64", [time(10), time(10)]),
        ("shown_at + interval 1 hour", "int64", [datetime(2026, 1, 1, 14, tzinfo=UTC), None]),
        ("len(recent) -- a comment", "int64", [2, 0]),
        ("list_sum(recent)", "int64", [2, None]),
        ("split_part(nullif(user, 'x'), 'u', 2)", "bytes", ["1", None]),
        ("[x * 2 for x in recent]", "int64[*]", [[2, 2], []]),
        ("list_transform(recent, lambda x: [user, NULL])", "bytes[*, *]", [[["u1", None]] * 2, []]),
        ("if(id = 1, NULL, [id])", "int64[*]", [None, [2]]),
    ],
)
def test_an_added_feature_has_the_value_and_type_of_its_expression(tmp_path, sql, type_text, expected):
    decoded = run(tmp_path, ROWS, features={"add": {"new": sql}})
    assert decoded.batch.features["new"].type_text == f"{type_text} or null"
    assert column(decoded, "new") == expected
    assert column(decoded, "recent") == [[1, 1], []]


def test_each_expression_sees_the_features_added_before_it(tmp_path):
    add = {"a": "id + 1", "b": "a * 10", "c": "id - 1", "d": "a + b + c"}
    decoded = run(tmp_path, ROWS, features={"add": add}, where="d > 30")
    assert arrow(decoded).select(list(add)).to_pylist() == [{"a": 3, "b": 30, "c": 1, "d": 34}]


def test_an_expression_can_use_features_that_are_left_out(tmp_path):
    features = {
        "include": ["id", "n"],
        "add": {"count": "len(recent)", "n": "count + 1"},
        "exclude": ["count"],
    }
    decoded = run(tmp_path, [*ROWS, impression(3, is_bot=True)], features=features, where="not is_bot")
    assert decoded.batch.features.names == ["id", "n-present", "n"]
    assert column(decoded, "n") == [3, 1]


def test_an_added_feature_can_take_the_name_of_an_excluded_one(tmp_path):
    add = {"before": "code", "code": "code::int + 5", "after": "code * 2"}
    decoded = run(tmp_path, ROWS, features={"add": add, "exclude": ["code"]})
    assert [column(decoded, name) for name in add] == [["1", "2"], [6, 7], [12, 14]]


def test_a_glob_can_exclude_added_features(tmp_path):
    features = {"include": "id", "add": {"part_a": "id", "part_b": "2", "n": "part_a + part_b"}}
    decoded = run(tmp_path, ROWS, features=features | {"exclude": "part_*"})
    assert arrow(decoded).to_pylist() == [{"id": 1, "n": 3}, {"id": 2, "n": 4}]


def test_a_double_that_is_left_out_keeps_its_precision(tmp_path):
    features = {"exclude": "price", "add": {"cents": "round(price * 100)::bigint"}}
    assert column(run(tmp_path, [impression(1, price=1234567.89)], features=features), "cents") == [123456789]


@pytest.mark.parametrize(
    ("kind", "name", "absurd"),
    [
        ("int", "time-millis", -1),
        ("long", "time-micros", 2**62),
        ("int", "date", 2**31 - 1),
        ("long", "timestamp-millis", 2**63 - 1),
        ("long", "local-timestamp-micros", -(2**63)),
    ],
)
def test_a_time_that_no_clock_shows_is_null_and_harms_no_other_row(tmp_path, kind, name, absurd):
    schema = schema_of({"t": {"type": kind, "logicalType": name}})
    decoded = run(tmp_path, [{"t": absurd}, {"t": 1}], schema, features={"add": {"text": "t::varchar"}})
    assert decoded.batch["text-present"].to_list() == [0, 1]
    assert decoded.batch["t"].to_list() == [absurd, 1]


def test_a_time_zone_can_come_from_the_row(tmp_path):
    rows = [impression(0, code="Asia/Tokyo"), impression(0, code="Mars")]
    decoded = run(tmp_path, rows, features={"add": {"local": "try(hour(shown_at AT TIME ZONE code))"}})
    assert column(decoded, "local") == [21]
    assert "try(...) does not catch" in decoded.faults[1].detail


def test_overrides_and_doubles_apply_to_added_features(tmp_path):
    add = {"hour": "hour(shown_at)", "third": "id / 3"}
    overrides = {"hour": {"dtype": "float32", "fill": -1}}
    batch = run(tmp_path, ROWS, features={"add": add, "overrides": overrides, "doubles": "float64"}).batch
    assert (batch["hour"].values.dtype, batch["hour"].to_list()) == ("float32", [13, -1])
    assert batch["third"].to_list() == [1 / 3, 2 / 3]


def test_a_null_or_false_where_drops_the_row(tmp_path):
    decoded = run(tmp_path, [impression(0), *ROWS], where="user <> 'u0'")
    assert column(decoded, "id") == decoded.row_messages.tolist() == [1]
    assert decoded.dropped["where"].tolist() == [0, 2]
    assert not decoded.faults


@pytest.mark.parametrize(
    ("sql", "bad"),
    [
        ("code::int", {"code": "secret"}),
        ("id * 4611686018427387904", {"id": 5}),
        ("hour(shown_at AT TIME ZONE if(code = 'secret', code, 'UTC'))", {"code": "secret"}),
    ],
)
def test_a_row_on_which_an_expression_fails_is_a_bad_message(tmp_path, sql, bad):
    rows = [impression(0) | bad, impression(1), impression(0), impression(0) | bad, impression(1)]
    decoded = run(
        tmp_path, rows, features={"add": {"fine": "id", "new": sql}}, where="id <> 0 or code <> '0'"
    )
    assert list(decoded.faults) == [0, 3]
    for fault in decoded.faults.values():
        assert fault.reason == Reason.FAILED_EXPRESSION
        assert "features.add.new" in fault.detail and "secret" not in fault.detail
    assert column(decoded, "fine") == [1, 1]
    assert decoded.dropped["where"].tolist() == [2]


def test_the_remedy_for_a_failing_expression_works(tmp_path):
    decoded = run(tmp_path, [impression(1, code="x")], features={"add": {"new": "try(code::int)"}})
    assert column(decoded, "new") == [None]


def test_a_row_that_where_drops_cannot_fail_in_the_sample(tmp_path):
    rows = [impression(1, code="x", is_bot=True), impression(2, code="x"), impression(3)]
    decoded = run(tmp_path, rows, where="not is_bot", sample={"keep": 1, "where": "code::int > 0"})
    assert {index: fault.detail.split()[0] for index, fault in decoded.faults.items()} == {1: "sample.where"}


def test_one_failing_row_makes_its_whole_message_bad(tmp_path):
    sample = messages(b'[{"n": "1"}, {"n": "x"}]', b'[{"n": "2"}, {"n": "3"}]')
    schema = save(tmp_path, schema_of({"n": "string"}))
    decoded = decode(sample, format="json", framing="none", schema=schema, where="n::int > 2")
    assert (list(decoded.faults), column(decoded, "n")) == ([0], ["3"])
    assert decoded.dropped["where"].tolist() == [1]


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("id +", "not an SQL expression"),
        ("id, id", "one SQL expression"),
        ("id; select 1", "one SQL expression"),
        ("id) + (id", "not an SQL expression"),
        ("id from range(3)", "not an SQL expression"),
        ("id\0", "character"),
        ("id + end", "end is a word of SQL"),
        ("shown_at::int", "Unimplemented type for cast"),
        ("prise", "no feature 'prise'; did you mean 'price'"),
        ("place.country", 'double quotes: "place.country"'),
        ('code = "FR"', "single quotes"),
        ('"kafka-offset"', "features.metadata"),
        ("lowr(code)", "lower"),
        ("hour(code)", "hour(VARCHAR)"),
        ("shown_at > '2026-13-45'", "2026-13-45"),
        ("regexp_matches(code, '(')", "missing )"),
        ("shown_at AT TIME ZONE 'Mars/Olympus'", "Mars/Olympus"),
        ("shown_at - shown_at", "epoch(...)"),
        ("{'a': id}", "cannot be a feature"),
        *(
            (sql, "its own row")
            for sql in (
                "random()",
                "uuid()",
                "now()",
                "today()",
                "current_date",
                "current_timestamp",
                "localtimestamp",
                "ago(interval 1 day)",
                "age(shown_at)",
                "sum(id)",
                "count(*)",
                "geomean(price)",
                "row_number() over ()",
                "id in (select 1)",
                "(select content from read_text('reader.avsc'))",
                "unnest(recent)",
                "regexp_split_to_table(code, ',')",
                "columns('id')",
                "#1",
                "$1",
                "current_setting('threads')",
                "pg_sleep(1)",
                "[random() for x in recent]",
            )
        ),
    ],
)
def test_a_mistake_is_named_at_start_up_with_its_key(tmp_path, sql, words):
    with pytest.raises(ConfigError, match=r"^topics\.events\.features\.add\.new: ") as raised:
        decoder(tmp_path, features={"add": {"fine": "id", "new": sql, "later": "id"}})
    assert words in str(raised.value) and str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"where": "price"}, "where: it gives FLOAT"),
        ({"sample": {"keep": 0.5, "where": "nope"}}, "sample.where: there is no feature"),
        ({"sample": {"keep": 0.5, "by": "price"}}, "sample.by: 'price' is float32"),
        ({"features": {"add": {"a": "b", "b": "id"}}}, "features.add.a: there is no feature 'b'"),
        ({"features": {"add": {"price": "id"}}}, "would both be the feature 'price'"),
        ({"features": {"add": {"Price": "price"}}}, "cannot tell 'Price' from 'price'"),
    ],
)
def test_other_mistakes_in_steps(tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        decoder(tmp_path, **settings)


def test_an_expression_that_only_real_values_satisfy_is_not_a_mistake(tmp_path):
    add = {"day": "concat('2026-01-0', code)::date"}
    assert column(run(tmp_path, ROWS, features={"add": add}), "day") == [date(2026, 1, 1), date(2026, 1, 2)]


def test_the_engine_reaches_no_file(tmp_path):
    import duckdb

    from headrace.steps.engine import connect

    with pytest.raises(duckdb.PermissionException):
        connect().sql(f"select * from read_text('{save(tmp_path, SCHEMA)}')")


def test_names_from_schemas_stay_names(tmp_path):
    odd, added = 'a"; drop view batch; --', 'b", 2 as "c'
    sample = messages(json.dumps({odd: 4, "A": 1, "a": 2, "select": 3, "": 0}).encode())
    add = {added: '"a""; drop view batch; --" + "a"', "d": '"b"", 2 as ""c" * "select"'}
    decoded = decode(sample, format="json", framing="none", features={"add": add})
    assert (column(decoded, added), column(decoded, "d")) == ([6], [18])


def test_text_that_is_not_utf8_passes_through_unchanged(tmp_path):
    schema = save(tmp_path, schema_of({"word": "string"}))
    decoded = decode(
        messages(b"\x04a\xff"), framing="none", schema=schema, features={"add": {"w": "word || '!'"}}
    )
    assert decoded.batch["w"].to_list() == [b"a\xff!"]


def test_utc_holds_in_any_zone_and_only_expressions_load_duckdb(tmp_path):
    schema = str(save(tmp_path, schema_of({"id": "long"})))
    script = f"""
import sys
from headrace.config import TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.messages import Messages

def decode(**settings):
    config = TopicConfig(framing="none", schema={schema!r}, **settings)
    decoder = TopicDecoder("events", config, None)
    decoder.adopt(decoder.propose(None))
    return decoder.decode(Messages.of([b"\\0"])).batch

decode(sample={{"keep": 0.5}}, time="id")
print({{"duckdb", "pyarrow"}} & sys.modules.keys())
print(decode(features={{"add": {{"h": "hour(to_timestamp(id))"}}}})["h"].to_list(), "pandas" in sys.modules)
"""
    command = ["env", "TZ=Asia/Tokyo", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True).split("\n") == ["set()", "[0] False", ""]
