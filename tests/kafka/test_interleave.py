import tracemalloc

from headrace.kafka.interleave import PartitionBuffer
from headrace.messages import Messages


def test_a_buffer_holds_about_what_it_counts():
    tracemalloc.start()
    try:
        buffer = PartitionBuffer(0, 100, 0)
        buffer.add(Messages.of([bytes(100_000)] * 100))
        assert sum(map(len, buffer.take_below(0.99))) == 99
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert buffer.waiting_bytes < held_bytes < 1_000_000
