"""Each remedy that an error about a schema names is followed, and gets the topic going again."""

import re

import pytest

import headrace
from headrace.errors import BadMessage, ConfigError
from tests.decode.avro.generate import array, record

PLACE = record("Place", x="int")
FIRST = record(id="int", size="int", place=PLACE, items=array(record("Item", a="int", b="int")))
ROW = {"id": 0, "size": 1, "place": {"x": 2}, "items": [{"a": 3, "b": 4}]}
TYPES = {field["name"]: field["type"] for field in FIRST["fields"]}


def changed(**types):
    return record(**{name: kind for name, kind in (TYPES | types).items() if kind is not None})


# The writer's schema, its values, and the remedies that the error must name.
CHANGES = {
    "retyped": (changed(size="string"), {"size": "big"}, {"exclude", "new path"}),
    "retyped record": (changed(place="string"), {"place": "here"}, {"exclude", "new path"}),
    "retyped in an array": (
        changed(items=array(record("Item", a="int", b="string"))),
        {"items": [{"a": 1, "b": "x"}]},
        {"exclude", "new path"},
    ),
    "dropped": (changed(size=None), {}, {"evolve", "exclude", "default"}),
    "null": (changed(size=["null", "int"]), {"size": None}, {"evolve", "exclude", "new path"}),
    "renamed record": (
        changed(place=PLACE | {"name": "Spot"}),
        {},
        {"evolve", "exclude", "alias", "new path"},
    ),
    "renamed message": (FIRST | {"name": "Renamed"}, {}, {"top alias", "other_types"}),
}
WORDS = {
    "evolve": "set `evolve: true`",
    "exclude": "to features.exclude",
    "default": "give it a default",
    "alias": "add an alias",
    "top alias": "the new name as an alias",
    "other_types": "set `other_types`",
    "new path": "write to a new output.path",
}


def follow(changing, remedy, error, schema):
    """Return the ids that the dataset should then hold."""
    settings = changing.topic_settings
    match remedy:
        case "evolve":
            settings["evolve"] = True
        case "exclude":
            settings["features"] = {"exclude": re.findall(r"add `(\S+)` to features.exclude", error)}
        case "default":
            changing.set_schema(changed(size=("int", 0)))
        case "alias":
            changing.set_schema(changed(place=PLACE | {"aliases": ["Spot"]}))
        case "top alias":
            changing.set_schema(FIRST | {"aliases": ["Renamed"]})
        case "other_types":
            settings["other_types"] = "skip"
            return [0]
        case "dead-letter":
            settings["on_schema_error"] = "dead-letter"
            return [0]
        case "new path":
            changing.output["path"] = str(changing.folder / "new")
            changing.path = changing.folder / "new" / changing.topic
            changing.set_schema(schema)
            settings["on_schema_error"] = "dead-letter"
            return None
    return [0, 1]


CASES = [
    (name, remedy) for name, (*_, remedies) in CHANGES.items() for remedy in sorted(remedies - {"new path"})
]


@pytest.mark.parametrize(
    ("change", "remedy", "evolve"),
    [
        *((*case, False) for case in [*CASES, ("retyped", "dead-letter"), ("retyped", "new path")]),
        ("retyped", "exclude", True),
        ("renamed message", "top alias", True),
    ],
)
def test_a_writer_that_cannot_be_read(changing, change, remedy, evolve):
    schema, values, remedies = CHANGES[change]
    changing.write(FIRST, ROW)
    changing.write(schema, ROW | {"id": 1} | values, subject="changed")
    with pytest.raises(BadMessage, match="`on_schema_error: dead-letter`") as stopped:
        changing.ingest(evolve=evolve)
    error = str(stopped.value)
    assert {name for name, words in WORDS.items() if words in error} == remedies
    expected = follow(changing, remedy, error, schema) or [1]
    assert [row["id"] for row in changing.ingest()] == expected


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        (changed(size=None), "'size', which is now missing"),
        (changed(size=["null", "int"]), "'size' is int64 in the dataset and would become int64 or null"),
        (changed(items=array(record("Item", a="int", b="int", c=("int", 1)))), "inside the array 'items'"),
    ],
)
def test_an_edited_schema_that_needs_evolve(changing, schema, complaint):
    changing.write(FIRST, ROW)
    changing.ingest()
    changing.set_schema(schema)
    with pytest.raises(ConfigError, match=complaint) as refused:
        changing.ingest()
    assert "`evolve: true`" in str(refused.value)
    assert changing.ingest(evolve=True)[0]["size"] == 1


@pytest.mark.parametrize(("remedy", "older"), [("Set `evolve: true`", None), ("give its field a default", 9)])
def test_a_required_field_that_was_left_out_at_first(changing, remedy, older):
    changing.write(FIRST, ROW)
    changing.ingest(features={"exclude": "size"})
    changing.write(FIRST, ROW | {"id": 1})
    with pytest.raises(ConfigError, match=f"'size' is new, and has no default.* {remedy}"):
        changing.ingest(features=None)
    if older:
        changing.set_schema(changed(size=("int", older)))
    assert [row["size"] for row in changing.ingest(evolve=not older)] == [older, 1]


@pytest.mark.parametrize(
    "remedy", ["add `kafka-key.size` to features.exclude", "take `key` out of the settings"]
)
def test_a_key_that_cannot_be_read(changing, remedy):
    for id, (kind, size) in enumerate([("int", 1), ("string", "big")]):
        key = changing.framed(
            record("Key", size=kind), {"size": size}, f"{changing.topic}-key" if id == 0 else "k"
        )
        changing.write(FIRST, ROW | {"id": id}, key=key)
    with pytest.raises(BadMessage, match=r"in its key: .* cannot be read as int; ") as stopped:
        changing.ingest(key={"format": "avro"})
    assert remedy in str(stopped.value)
    assert "`size`" not in str(stopped.value)
    settings = {"key": None} if "take" in remedy else {"features": {"exclude": "kafka-key.size"}}
    assert [row["size"] for row in changing.ingest(**settings)] == [1, 1]


def test_a_live_reader_follows_once_the_service_has(changing):
    changing.write(FIRST, ROW)
    changing.ingest(evolve=True)
    before = headrace.snapshot(changing.path)
    changing.write(changed(size=None, later="int"), ROW | {"id": 1, "later": 5})

    def live():
        return (
            headrace.read_kafka(changing.settings, changing.topic).to_arrow().read_all()["size"].to_pylist()
        )

    with pytest.raises(Exception, match="once `headrace run` has got past the message"):
        live()
    changing.ingest()
    assert live() == [1, None]
    (row,) = (
        headrace.read_kafka(changing.settings, changing.topic, start=before).to_arrow().read_all().to_pylist()
    )
    assert row == changing.rows(snapshot=before)[0] | {"id": 1, "size": None}
