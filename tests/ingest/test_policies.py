"""What each policy does with a bad message."""

import base64

import pytest

from headrace.errors import BadMessage, HeadraceError
from tests.ingest.rig import BAD, SCHEMA, encode, events

MIXED = [*events([0, 1]), None, BAD, *events([4]), b"", *events([6])]
CLASHING = SCHEMA | {"fields": [{"name": "id", "type": "string"}, {"name": "note", "type": "string"}]}


def test_dead_letters_and_tombstones(rig):
    rig.send(MIXED)
    running = rig.run_to_end()
    assert rig.ids() == [0, 1, 4, 6]
    assert [(each["offset"], base64.b64decode(each["value"])) for each in rig.dead_letters()] == [
        (3, BAD),
        (5, b""),
    ]
    assert rig.summary().skipped == {"tombstones": 1}
    assert running.metric("bad_messages_total", reason="truncated") == 2


def test_skip_counts_what_it_drops(rig):
    rig.topic_settings["on_error"] = "skip"
    rig.send(MIXED)
    rig.run_to_end()
    assert rig.ids() == [0, 1, 4, 6]
    assert not rig.dead_letters()
    assert rig.summary().skipped == {"tombstones": 1, "truncated": 2}


def test_stop_commits_all_before_the_message_and_its_remedy_works(rig):
    rig.topic_settings["on_error"] = "stop"
    rig.send(MIXED)
    for _ in range(2):
        with pytest.raises(BadMessage, match=r"\[0\] offset 3: truncated.*on_error: dead-letter"):
            rig.run_to_end()
        assert rig.ids() == [0, 1]
        assert rig.summary().next_offset == 3
    rig.topic_settings["on_error"] = "dead-letter"
    rig.run_to_end()
    assert rig.ids() == [0, 1, 4, 6]


def test_a_writer_schema_that_cannot_resolve_stops_until_told_otherwise(rig, registry):
    rig.use_registry(registry)
    good, clashing = rig.register(registry, SCHEMA), rig.register(registry, CLASHING, subject="other")
    stranger = encode({"id": "one", "note": ""}, CLASHING, clashing)
    rig.send([*events([0], schema_id=good), stranger, *events([2], schema_id=good)])
    with pytest.raises(BadMessage, match=r"offset 1: incompatible-schema.*id.*on_schema_error: dead-letter"):
        rig.run_to_end()
    assert rig.ids() == [0]
    rig.topic_settings["on_schema_error"] = "dead-letter"
    rig.run_to_end()
    assert rig.ids() == [0, 2]
    assert [each["reason"] for each in rig.dead_letters()] == ["incompatible-schema"]


def test_a_thousand_bad_messages_first_commit_nothing_and_name_the_framing(rig, registry):
    rig.output["roll"] = {"size": 2000, "age": "1ms"}
    schema_id = rig.register(registry, SCHEMA)
    rig.send(events(range(1000), schema_id=schema_id))
    with rig.running() as running, pytest.raises(HeadraceError, match=r"1,000 messages.*look like.*onfluent"):
        running.result()
    assert (rig.dead_letters(), rig.staged(), rig.summary().next_offset) == ([], [], 0)
    rig.use_registry(registry)
    rig.output["roll"] = {}
    rig.run_to_end()
    assert rig.ids() == list(range(1000))


def test_one_good_message_among_the_first_thousand_is_enough(rig):
    rig.output["roll"] = {"size": 20_000}
    rig.send([BAD] * 999 + events([0]) + [BAD] * 1000)
    rig.run_to_end()
    assert rig.ids() == [0]
    assert len(rig.dead_letters()) == 1999


def test_a_bounded_run_of_only_bad_messages_stops(rig):
    rig.send([BAD, None, BAD])
    with pytest.raises(HeadraceError, match="2 messages and none is good"):
        rig.run_to_end()
    assert rig.summary().next_offset == 0


def test_a_good_message_in_any_partition_or_any_earlier_run_counts(rig):
    rig.send([BAD])
    rig.send(events([0]), partition=1)
    rig.run_to_end()
    rig.send([BAD] * 1000)
    rig.run_to_end()
    assert len(rig.dead_letters()) == 1001
