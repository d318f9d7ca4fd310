"""What another replica's fence does to one that still holds the partition."""

import random

from tests.ingest.rig import events, read_ids


def test_a_compressed_shard_that_was_deleted_before_its_roll_is_written_again(rig):
    rig.output["compression"] = "gzip"
    rig.send([events([each], random.Random(each).randbytes(50_000).hex())[0] for each in range(30)])
    with rig.running() as running:
        running.wait_for_metric("uncommitted_records", 30)
        [staged] = running.wait_for(rig.staged, "a staged file")
        staged.unlink()
        running.wait_for(
            lambda: rig.clock.advance(3600) or running.metric("committed_records_total") == 30, "a commit"
        )
    assert read_ids(rig.shards(), "GZIP") == list(range(30))


def test_a_stop_is_clean_when_another_writer_has_taken_the_messages(rig):
    rig.send(events(range(10)))
    with rig.running() as fenced:
        fenced.wait_for_metric("uncommitted_records", 10)
        rig.kafka["group.id"] = "another"
        rig.run_to_end()
        assert fenced.stop() is False  # It does not raise "stopped without committing".
    assert rig.ids() == list(range(10))
