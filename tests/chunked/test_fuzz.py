"""Mutated input gives a result or a named error, never anything else. Set FUZZ_ROUNDS for a longer run.

Hashes and checksums are made right after mutating, so that the parsers behind them are reached.
"""

import io
import os
import random
from collections import Counter

import cramjam
import pytest

from headrace import chunked
from headrace.chunked.envelope import HEADER
from headrace.chunked.manifest import split_body
from headrace.chunked.protos import Manifest
from headrace.chunked.riegeli import layout
from headrace.chunked.riegeli.highway import highway_hash
from headrace.chunked.riegeli.writer import RiegeliWriter
from headrace.chunked.splitting import split_in_memory
from headrace.chunked.wire import varint
from headrace.errors import HeadraceError
from tests.chunked.kafka_log import as_group, assemble, group
from tests.chunked.samples import Everything, random_message

pytestmark = pytest.mark.kernels

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1000"))
MESSAGES = [random_message(Everything, seed, depth=1) for seed in range(8)]
COMPRESSORS = {
    b"b": lambda data: cramjam.brotli.compress(data, level=1),
    b"z": cramjam.zstd.compress,
    b"s": cramjam.snappy.compress_raw,
}


def mutate(rng, original):
    data = bytearray(original)
    for _ in range(rng.randrange(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([12, len(data)])) + 1)
        patch = rng.choice(
            [b"", rng.randbytes(1), b"\0", b"9", varint(rng.getrandbits(rng.randrange(1, 65)))]
        )
        data[at : at + rng.choice([0, 1, len(patch), len(patch), 9999])] = patch
    return bytes(data)


def section(compression, data):
    return data if compression == b"\0" else varint(len(data)) + bytes(COMPRESSORS[compression](data))


def mutated_file(rng, chunks, metadata):
    """One part is mutated, or one number in the group's header, or now and then nothing."""
    part, compression = rng.randrange(6), rng.choice([b"\0", *COMPRESSORS])
    encoded = metadata.SerializeToString()
    records = [*chunks, mutate(rng, encoded) if part == 0 else encoded]
    sizes = b"".join(varint(len(record)) for record in records)
    sizes = section(compression, mutate(rng, sizes) if part == 1 else sizes)
    values = b"".join(records)
    data = compression + varint(len(sizes)) + sizes
    data += section(compression, mutate(rng, values) if part == 2 else values)
    data = mutate(rng, data) if part == 3 else data
    header = layout.GroupHeader(
        len(data), highway_hash(data), layout.RECORDS_GROUP, len(records), len(values)
    )
    if part == 4:
        name, bits = rng.choice([("data_size", 64), ("kind", 8), ("record_count", 56), ("decoded_size", 64)])
        header = header._replace(**{name: rng.getrandbits(rng.randrange(1, bits + 1))})
    RiegeliWriter(signature := io.BytesIO())
    return signature.getvalue() + header.pack() + data


def test_riegeli_files():
    rng, outcomes = random.Random(1), Counter()
    splits = [split_in_memory(message, 200) for message in MESSAGES]
    for _, metadata in splits:
        for index, info in enumerate(metadata.chunks):
            info.offset = 64 + index
    for _ in range(ROUNDS):
        try:
            chunked.read_from_bytes(mutated_file(rng, *rng.choice(splits)), Everything())
            outcomes["merged"] += 1
        except HeadraceError as error:
            outcomes[type(error).__name__] += 1
    assert set(outcomes) == {"merged", "DamagedFile", "MergeError"}


def test_envelope_headers():
    rng, sent, landed = random.Random(2), group(bytes(range(25)), "g"), set()
    for _ in range(ROUNDS):
        value, [(_, header)] = rng.choice(sent)
        tally = assemble([(value, [(HEADER, mutate(rng, header))]), *sent])
        assert tally.accounted >= len(sent)
        landed.update(tally.values)
    assert landed == {bytes(range(25))}


def mutated_body(rng, body):
    *chunks, encoded = body
    manifest, part = Manifest.FromString(encoded), rng.randrange(3)
    if part == 0:
        return chunks, mutate(rng, encoded)
    if part == 1:
        manifest.descriptors = mutate(rng, manifest.descriptors)
    else:
        index = rng.randrange(len(chunks))
        chunks[index] = mutate(rng, chunks[index])
        manifest.metadata.chunks[index].size = len(chunks[index])
    return chunks, manifest.SerializeToString()


def test_envelope_bodies():
    rng, outcomes = random.Random(3), Counter()
    bodies = [split_body(message, 200) for message in MESSAGES]
    for _ in range(ROUNDS):
        tally = assemble(as_group(*mutated_body(rng, rng.choice(bodies))))
        assert tally.accounted == 1
        outcomes[tally.bad.get(0, "merged").split(":")[0]] += 1
    assert min(outcomes["merged"], outcomes["malformed"]) > ROUNDS // 50
