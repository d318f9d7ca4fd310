import gzip
import io
import pickle
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import ConfigError
from headrace.shards.tfrecord.compression import PIECE_BYTES, named_compression
from headrace.shards.tfrecord.scan import DamagedRecord, scan
from tests.shards.tfrecord.files import PACK, framed, header

pytestmark = pytest.mark.kernels
each_compression = pytest.mark.parametrize("compression", PACK)


class Trickle(io.BytesIO):
    def __init__(self, data, most):
        super().__init__(data)
        self.most = most

    def read(self, size):
        return super().read(min(size, self.most))


def read(data, compression="none", most=PIECE_BYTES):
    """The records before any damage, and the damage."""
    records = []
    try:
        for block in scan(Trickle(data, most), "file", compression):
            records += block.payloads()
    except DamagedRecord as damage:
        return records, damage
    return records, None


def test_reads_the_bytes_that_tensorflow_writes():
    assert read(bytes.fromhex("0200000000000000 78270b34 6130 5190a7a8")) == ([b"a0"], None)


@each_compression
@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 60))
def test_records_do_not_depend_on_how_the_stream_is_cut(compression, records, most):
    assert read(PACK[compression](framed(records)), compression, most) == (records, None)


@each_compression
def test_records_longer_than_a_piece(compression):
    records = [b"a", random.Random(0).randbytes(PIECE_BYTES + 5), b"", bytes(2 * PIECE_BYTES), b"z"]
    assert read(PACK[compression](framed(records)), compression) == (records, None)


@each_compression
def test_more_records_than_a_block_holds(compression):
    assert read(PACK[compression](framed([b""]) * 20_000), compression) == ([b""] * 20_000, None)


@each_compression
def test_a_file_of_no_bytes_is_empty(compression):
    assert read(b"", compression) == ([], None)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("most", [1, 7, PIECE_BYTES])
def test_joined_streams_read_as_one(compression, most):
    joined = b"".join(PACK[compression](framed(records)) for records in ([b"a"], [], [b"b", b"c"]))
    assert read(joined, compression, most) == ([b"a", b"b", b"c"], None)


def test_every_cut_is_named_with_its_offset():
    data = framed([b"first", b"second"])
    for size in range(22, len(data)):
        records, damage = read(data[:size])
        assert (records, damage.offset) == ([b"first"], 21)
        assert damage.problem.endswith("header" if size < 21 + 12 else "payload")


def test_every_changed_byte_is_named_with_its_offset():
    data = framed([b"first", b"second"])
    for at in range(21, len(data)):
        records, damage = read(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        part = "length" if at < 21 + 12 else "payload"
        assert records == [b"first"]
        assert str(damage) == f"file is damaged at offset 21: the record's {part} fails its checksum"
    assert str(pickle.loads(pickle.dumps(damage))) == str(damage)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_damage_to_a_compressed_stream_is_never_silent(compression):
    data = PACK[compression](framed([b"first", b"second"]))
    for size in range(1, len(data)):
        assert "cut short" in read(data[:size], compression)[1].problem
    assert read(data[:-1] + bytes([data[-1] ^ 1]), compression)[1]
    assert read(data + b"some bytes that follow", compression)[1]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_the_wrong_compression_is_named(compression):
    data = framed([b"some record"])
    assert f"looks compressed with {compression}" in read(PACK[compression](data))[1].problem
    assert f"not valid {compression}" in read(data, compression)[1].problem


@pytest.mark.parametrize(("length", "problem"), [(2**31, "ends"), (2**31 + 1, "2 GiB"), (2**64 - 1, "2 GiB")])
def test_a_length_is_not_trusted(length, problem):
    assert problem in read(header(length) + b"little")[1].problem


def test_memory_stays_small_however_far_a_file_expands():
    data = gzip.compress(framed([bytes(1000)]) * 30_000, 1)
    read(framed([b"compile first"]))
    tracemalloc.start()
    count = sum(map(len, scan(io.BytesIO(data), "file", "gzip")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 30_000
    assert peak < 10 * PIECE_BYTES


def test_compression_names():
    names = ["", None, "GZIP", "gzip", "ZLIB"]
    assert list(map(named_compression, names)) == ["none", "none", "gzip", "gzip", "zlib"]
    with pytest.raises(ConfigError, match="'SNAPPY'"):
        named_compression("SNAPPY")
