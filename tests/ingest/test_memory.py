"""What partitions hold while they wait."""

from headrace.ingest import member, partition, writer
from tests.ingest.rig import events

PARTITIONS, MESSAGES = 12, 200


def test_waiting_partitions_share_one_bound(rig, monkeypatch, decoder_answers):
    for name, size in (("_POLL_BYTES", 200_000), ("_LEAST_POLL_BYTES", 10_000), ("_WAITING_BYTES", 400_000)):
        monkeypatch.setattr(member, name, size)
    monkeypatch.setattr(partition, "_WORTHWHILE_BYTES", 10_000)
    rig.use_wide_topic(PARTITIONS)
    for index in range(PARTITIONS):
        rig.send(events(range(MESSAGES), "x" * 800), index)
    received, receive = {}, writer.RangeWriter.receive

    def counting(self, messages):
        received[self] = received.get(self, 0) + len(messages)
        receive(self, messages)

    monkeypatch.setattr(writer.RangeWriter, "receive", counting)
    with rig.running(until_end=True) as running:
        running.wait_for(lambda: len(received) == PARTITIONS, "every partition to have messages")
        assert sum(received.values()) < 400 + PARTITIONS * 25  # Each counts as 1,000 bytes.
        decoder_answers.set()
        assert running.result()
        assert running.metric("committed_records_total") == PARTITIONS * MESSAGES
