import json

import pytest

import headrace
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.decode.registry import Registry
from headrace.errors import ConfigError, Fault, Reason
from headrace.maintenance import pending
from headrace.messages import BadMessages, Messages
from headrace.readers.stored.query import Snapshot
from headrace.sink import PartitionFacts
from tests.ingest.rig import encode
from tests.maintenance.orders import FITTING, SCHEMA, STRICT, Orders, both_formats
from tests.steps.support import schema_of


def set_aside(orders, values, reason=Reason.OVER_LIMIT, **columns):
    """As one entry of dead letters, as the service would have written under other settings."""
    _, writer = orders._writer(None)
    orders._ranges.clear()
    log = writer.log(0)
    letters = writer.begin(log.recover(PartitionFacts("id", 0)))
    offsets = range(letters.next_offset, letters.next_offset + len(values))
    messages = Messages.of(values, offsets=offsets, timestamps_ms=orders.now_ms, **columns)
    letters.write_dead_letters(BadMessages(messages, [Fault(reason, "then")] * len(values)))
    letters.advance(offsets.stop)
    letters.roll()
    log.commit(letters)


@both_formats
def test_each_good_letter_becomes_a_record_once_and_is_new_to_since(orders, monkeypatch):
    monkeypatch.setattr(pending, "_FILES_PER_CHANGE", 2)
    splits = {"by": "kafka-offset", "fractions": {"a": 0.5, "b": 0.5}}
    orders.topic |= {"splits": splits, "folders": "day"}
    bad = {1, 2, 7, 13, 19}
    ids = orders.write_many(4, bad=bad)
    orders.write_values([b"\xff"])
    before = orders.snapshot()

    result = orders.replay()

    assert (result.letters, result.records, result.remaining) == (5, 5, {"truncated": 1})
    assert sorted(orders.ids(since=before)) == sorted(bad)
    assert sorted(orders.ids(snapshot=before)) == sorted(set(ids) - bad)
    assert headrace.statistics(orders.location, since=before)["id"].count == 5
    after = orders.snapshot()
    assert Snapshot.from_text(after, "").kafka == Snapshot.from_text(before, "").kafka
    assert (orders.replay().letters, orders.snapshot()) == (0, after)
    orders.assert_sound(ids, letters=1)

    orders.write([20], bad={20})
    orders.replay()
    orders.compact()
    orders.erase("2", by="id")
    assert orders.ids(since=after) == [20]
    assert sorted(orders.ids(since=before, snapshot=after)) == sorted(bad - {2})


def test_a_replayed_row_is_the_one_that_the_service_would_have_written(tmp_path):
    both = []
    for name, features in (("replayed", STRICT), ("direct", FITTING)):
        (tmp_path / name).mkdir()
        orders = Orders(tmp_path / name)
        orders.now_ms, metadata = 1_767_268_800_000, {"metadata": ["partition", "offset", "timestamp", "key"]}
        splits = {"by": "kafka-offset", "fractions": {"a": 0.5, "b": 0.5}}
        orders.topic |= {"features": features | metadata, "splits": splits}
        orders.write_many(4, bad=range(1, 20))
        orders.replay(features=FITTING | metadata)
        both.append([sorted(orders.rows(split=each), key=lambda row: row["id"]) for each in "ab"])
    assert both[0] == both[1]


def test_the_rest_stay_with_their_new_reasons_whatever_on_error_says(orders):
    orders.write([0])
    set_aside(
        orders, [b"\xff", encode(orders.order(1), SCHEMA)], keys=[b"k", None], headers=[[("h", b"1")], None]
    )
    (old, _) = orders.letters()

    assert orders.replay(on_error="skip").remaining == {"truncated": 1}

    (new,) = orders.letters()
    assert new == old | {"reason": "truncated", "detail": new["detail"]} != old
    change = orders.dataset().change
    orders.replay(on_error="stop")
    assert orders.dataset().change == change


def test_row_steps_apply(orders):
    orders.write(range(6), bad=range(1, 6))
    result = orders.replay(where="id % 2 = 0")
    assert (result.letters, result.records, result.dropped) == (5, 2, {"where": 3})
    orders.assert_sound([0, 2, 4])


def test_settings_that_do_not_fit_the_dataset_change_nothing(orders):
    orders.write(range(2), bad={1})
    with pytest.raises(ConfigError, match="folders"):
        orders.replay(folders="day")
    orders.assert_sound([0], letters=1)


def test_the_pieces_of_a_chunked_message_become_one_record(orders, monkeypatch):
    monkeypatch.setattr(pending, "_FILES_PER_CHANGE", 1)
    orders.write([0])

    def pieces_of(id):
        return list(pieces(encode(orders.order(id, user="u" * 3000), SCHEMA), f"group-{id}", 1024))

    one, two, unfinished = map(pieces_of, (1, 2, 3))
    for some in (one, two[:1] + one[:1], two[1:] + unfinished[1:]):
        set_aside(orders, [value for _, value in some], headers=[[(HEADER, header)] for header, _ in some])

    result = orders.replay()

    assert (result.records, result.letters) == (2, len(one) + 1 + len(two))
    orders.assert_sound([0, 1, 2], letters=len(unfinished) - 1)


def test_under_evolve_letters_extend_the_features(orders, registry, monkeypatch):
    monkeypatch.setattr(Registry, "grace_seconds", 0)
    orders.write([0])
    orders.settings["schema_registry"] = registry.properties
    values = []
    for id, added in enumerate([{}, {"note": "string"}, {"note": "string", "size": "long"}], 1):
        schema = SCHEMA | {"fields": SCHEMA["fields"] + schema_of(added)["fields"]}
        schema_id = registry.register("orders-value", json.dumps(schema))
        values.append(encode(orders.order(id, note="n", size=7), schema, schema_id))
    set_aside(orders, [*values, b"\0\0\0\1\0"], Reason.UNKNOWN_SCHEMA)

    assert orders.replay(framing="confluent", evolve=True).remaining == {"unknown-schema": 1}

    assert [(row["id"], row["note"], row["size"]) for row in orders.rows()] == [
        (0, None, None),
        (1, None, None),
        (2, "n", None),
        (3, "n", 7),
    ]
    orders.assert_sound(range(4), letters=1)
