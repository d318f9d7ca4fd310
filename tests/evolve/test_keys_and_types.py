"""Keys, headers, and messages of other types, through the service."""

import pytest

import headrace
from headrace.errors import BadMessage, ConfigError
from tests.decode.avro.generate import array, encode, record
from tests.decode.support import prefixed, save
from tests.shards.writing import HALVES, both_formats

VALUE = record(id="int")
KEY = record("Key", user="long", path=array("string"))


def send(changing, id, key_schema=None, key=None, subject=None, **options):
    subject = subject or f"{changing.topic}-key"
    changing.write(
        VALUE, {"id": id}, key=changing.framed(key_schema, key, subject) if key_schema else key, **options
    )


@both_formats
def test_keys_have_features_that_evolve(changing):
    send(changing, 0, KEY, {"user": 42, "path": ["a", "b"]})
    send(changing, 1)
    send(changing, 2, key=b"junk")
    changing.send([None], key=b"a tombstone's key is not read")
    changing.ingest(key={"format": "avro"}, evolve=True, splits=HALVES | {"by": "kafka-key.user"})
    send(changing, 3, record("Key", user="long", zone=("string", "eu")), {"user": 7, "zone": "us"})
    send(changing, 4, KEY, {"user": 8, "path": []})
    expected = [
        {"id": 0, "kafka-key.user": 42, "kafka-key.path": ["a", "b"], "kafka-key.zone": "eu"},
        {"id": 1, "kafka-key.user": None, "kafka-key.path": None, "kafka-key.zone": None},
        {"id": 3, "kafka-key.user": 7, "kafka-key.path": None, "kafka-key.zone": "us"},
        {"id": 4, "kafka-key.user": 8, "kafka-key.path": [], "kafka-key.zone": "eu"},
    ]
    assert changing.ingest() == expected
    assert (
        headrace.read_kafka(changing.settings, changing.topic).to_arrow().read_all().to_pylist() == expected
    )
    (letter,) = changing.dead_letters()
    assert (letter["reason"], letter["detail"][:11]) == ("wrong-framing", "in its key:")


def test_the_first_good_key_gives_the_schema_where_no_subject_does(changing):
    send(changing, 0)
    send(changing, 1, "string", "k", subject="elsewhere")
    rows = changing.ingest(key={"format": "avro"}, features={"include": "id", "metadata": "key"})
    assert [row["kafka-key.value"] for row in rows] == [None, "k"]
    assert rows[1]["kafka-key"].endswith(b"\x02k")


def test_keys_and_headers_can_be_added_to_a_dataset(changing):
    send(changing, 0, key=b"old", headers=[("ce_type", b"old")])
    changing.ingest()
    key = {"framing": "none", "schema": str(save(changing.folder, KEY))}
    headers = [("ce_type", b"first"), ("ce_type", b"last"), ("empty", b""), ("null", None)]
    send(changing, 1, key=encode(KEY, {"user": 5, "path": ["a", "b"]}), headers=headers)
    send(changing, 2)
    overrides = {"kafka-key.path": {"shape": 2, "fill": "-"}, "kafka-key.user": {"name": "user"}}
    changing.ingest(key=key, features={"headers": ["ce_type", "empty", "null"], "overrides": overrides})
    assert changing.column("user") == [None, 5, None]
    assert changing.column("kafka-header.ce_type") == [None, "last", None]
    assert changing.column("kafka-header.empty") == [None, "", None]
    assert changing.column("kafka-header.null") == [None] * 3
    assert changing.numbers("kafka-key.path") == [[b"-", b"-"], [b"a", b"b"], [b"-", b"-"]]
    with pytest.raises(ConfigError, match=r"'kafka-offset' is new.* Take it out of the settings"):
        changing.ingest(features={"metadata": "offset", "overrides": overrides})
    assert changing.ingest(key=None, features={"include": "id"}) == [{"id": 0}, {"id": 1}, {"id": 2}]


def test_a_string_key_and_a_key_whose_id_is_in_a_header(changing):
    schema_id = changing.register(changing.registry, "string", "elsewhere")
    send(changing, 0, key=b"\x02k", headers=[("__key_schema_id", prefixed(schema_id, b""))])

    def live(**key):
        changing.topic_settings["key"] = key
        return headrace.read_kafka(changing.settings, changing.topic).to_arrow().read_all().to_pylist()

    assert live(format="string") == [{"id": 0, "kafka-key": "\x02k"}]
    assert live(format="avro") == [{"id": 0, "kafka-key.value": "k"}]


PAID, SHIPPED = record("Paid", id="int"), record("Shipped", id="int", box="int")


@pytest.mark.parametrize("as_union", [False, True])
def test_other_types_are_skipped_however_many_come_first(changing, as_union):
    def framed(schema, row):
        if as_union:
            return changing.framed([PAID, SHIPPED], (schema["name"], row))
        return changing.framed(schema, row, subject=schema["name"])

    changing.send([framed(SHIPPED, {"id": 0, "box": 1})] * 1100 + [framed(PAID, {"id": 1})])
    assert changing.ingest(message_type="Paid", other_types="skip", evolve=True) == [{"id": 1}]
    assert changing.summary().skipped == {"other-type": 1100}


def test_other_types_follow_on_schema_error_unless_told(changing):
    changing.write(PAID, {"id": 0})
    changing.write(SHIPPED, {"id": 1, "box": 1}, subject="shipped")
    changing.write(record("Paid", id="string"), {"id": "2"}, subject="broken")
    with pytest.raises(BadMessage, match="offset 1: incompatible-schema"):
        changing.ingest()
    with pytest.raises(BadMessage, match="offset 2: incompatible-schema"):
        changing.ingest(other_types="dead-letter")
    assert [letter["reason"] for letter in changing.dead_letters()] == ["other-type"]


def test_the_key_of_another_type_is_not_read(changing):
    changing.write(
        PAID, {"id": 0}, key=changing.framed(KEY, {"user": 1, "path": []}, f"{changing.topic}-key")
    )
    changing.write(SHIPPED, {"id": 1, "box": 1}, subject="shipped", key=b"unframed")
    wider = changing.framed(record("Key", user="long", box="int"), {"user": 1, "box": 1}, "boxes")
    changing.write(SHIPPED, {"id": 2, "box": 1}, subject="shipped", key=wider)
    rows = changing.ingest(key={"format": "avro"}, other_types="skip", evolve=True)
    assert rows == [{"id": 0, "kafka-key.user": 1, "kafka-key.path": []}]
    assert changing.summary().skipped == {"other-type": 2}


def test_a_json_schema_with_another_title_is_another_type(changing):
    schema = {"type": "object", "title": "Paid", "properties": {"id": {"type": "integer"}}}
    changing.write_json(schema | {"title": "Shipped"}, {"id": 0})
    changing.write_json(schema, {"id": 1})
    assert changing.ingest(format="json", other_types="skip") == [{"id": 1}]
