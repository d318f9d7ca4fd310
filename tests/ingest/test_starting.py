"""How a run begins."""

import pytest
from confluent_kafka.admin import AdminClient

from headrace.errors import ConfigError, HeadraceError
from tests.ingest.rig import events

PARTITIONS = 48


def test_offsets_asked_of_the_broker_grow_in_step_with_partitions(rig, monkeypatch):
    rig.use_wide_topic(PARTITIONS)
    rig.send(events([7]))
    asked, list_offsets = [], AdminClient.list_offsets

    def counting(self, partitions, **options):
        asked.extend(partitions)
        return list_offsets(self, partitions, **options)

    monkeypatch.setattr(AdminClient, "list_offsets", counting)
    rig.run_to_end()
    assert rig.ids() == [7]
    assert 0 < len(asked) < PARTITIONS**2 / 2


def test_a_later_start_gets_past_a_topic_that_begins_with_only_bad_messages(rig):
    rig.send([b"\xff"] * 3)
    with pytest.raises(HeadraceError, match="none is good"):
        rig.run_to_end()
    rig.topic_settings["start"] = "latest"
    rig.run_to_end()
    rig.send(events([1, 2]))
    rig.run_to_end()
    assert (rig.ids(), rig.dead_letters()) == ([1, 2], [])


def test_a_broken_schema_file_is_reported_while_the_broker_is_away(rig):
    (rig.folder / "event.avsc").write_text("{")
    rig.topic_settings["framing"] = "single-object"
    rig.broker.stop()
    with rig.running() as running, pytest.raises(ConfigError, match=r"event\.avsc"):
        running.result()
