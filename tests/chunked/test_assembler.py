import json
import random

import pytest

from headrace.chunked.assembler import MAX_OPEN_GROUPS, REMEMBERED_GROUPS
from headrace.chunked.envelope import HEADER
from headrace.chunked.sending import pieces
from headrace.chunked.state import ChunkState
from headrace.errors import HeadraceError
from headrace.messages import Messages
from tests.chunked.kafka_log import Assembler, Tally, assemble, group, log, ordinary, settings
from tests.chunked.samples import Everything, canonical, random_message

VALUE = bytes(range(25))
TIMEOUT_SECONDS = 600


class Clock:
    now = 0

    def __call__(self):
        return self.now


def stored(state):
    return ChunkState.from_json(json.loads(json.dumps(state.to_json())))


@pytest.mark.parametrize("headers", [None, [("trace", b"1")]])
def test_a_batch_without_pieces_passes_untouched(headers):
    messages = log([(b"a", headers), (None, None)], start=7)
    [step] = Assembler(settings(), 7).feed(messages)
    assert step.messages is messages
    assert (step.next_offset, step.state.to_json(), step.state.replay_from) == (9, None, None)


def test_a_group_takes_the_place_of_its_last_message():
    first, second, third = [(value, [("id", b"1"), *headers]) for value, headers in group(VALUE, "g")]
    messages = log([third, *ordinary(b"before"), first, second, *ordinary(b"after")], timestamp_ms=55)
    steps = Assembler(settings(), 0).feed(messages)
    assert Tally(steps).values == [b"before", VALUE, b"after"]
    assert [step.state.replay_from for step in steps] == [0, 0, 0, None, None]
    whole = Tally(steps).messages
    assert (whole.partitions[1], whole.offsets[1], whole.keys[1]) == (3, 3, b"k")
    assert (whole.timestamps_ms[1], whole.headers[1]) == (55, [("id", b"1")])


@pytest.mark.parametrize("size", [0, 1, 10, 11, 20])
def test_values_of_every_size_around_a_piece(size):
    sent = group(VALUE[:size], "g")
    assert len(sent) == max(1, (size + 9) // 10)
    assert assemble(sent).values == [VALUE[:size]]


def test_split_protobufs_are_merged():
    messages = [random_message(Everything, seed) for seed in range(10)]
    sent = [piece for message in messages for piece in group(message, "g", 500)]
    assert assemble(sent).values == [canonical(message) for message in messages]


def test_a_used_id_with_another_value_is_not_a_repeat():
    tally = assemble(group(VALUE, "g") + group(VALUE[::-1], "g") + group(VALUE, "g") + group(VALUE, "h"))
    assert (tally.values, tally.repeated) == ([VALUE, VALUE[::-1], VALUE], 3)


def interleaved(rng, sources):
    turns = [source for source in map(list, sources) for _ in source]
    rng.shuffle(turns)
    return [source.pop(0) for source in turns]


@pytest.mark.parametrize("seed", range(60))
def test_each_group_lands_once_through_retries_and_restarts(seed):
    rng = random.Random(seed)
    values = [rng.randbytes(rng.randrange(5, 60)) for _ in range(12)]
    sources = [ordinary(value) for value in values[:4]]
    for index, value in enumerate(values[4:]):
        sent = group(value, str(index))
        sources += [sent, rng.choices(sent, k=rng.randrange(3)), sent * rng.randrange(2)]
    orphans = group(VALUE, "orphan")[:2]
    messages = log(interleaved(rng, [*sources, orphans, [(b"", [(HEADER, b"nonsense")])]]))

    clock, committed, next_offset, state = Clock(), [], 0, ChunkState()
    while next_offset < len(messages):
        assembler, steps = Assembler(settings(), next_offset, stored(state), clock), []
        position, crash = assembler.start_offset, next_offset + rng.randrange(20)
        while position < crash:
            size = rng.randrange(1, 8)
            steps += assembler.feed(messages[position : position + size])
            position += size
        if steps := steps[: rng.randrange(len(steps) + 1)]:
            committed += steps
            next_offset, state = steps[-1].next_offset, steps[-1].state
    clock.now += TIMEOUT_SECONDS
    assembler = Assembler(settings(), next_offset, stored(state), clock)
    committed += assembler.feed(messages[assembler.start_offset :]) + assembler.idle()

    tally = Tally(committed)
    assert sorted(tally.values) == sorted(values)
    assert sorted(fault.split(":")[0] for fault in tally.bad.values()) == [
        *["incomplete-chunks"] * 2,
        "malformed",
    ]
    assert tally.accounted == len(messages)
    assert committed[-1].state.replay_from is None


def test_an_unfinished_group_times_out_and_can_be_sent_again():
    clock, sent = Clock(), group(VALUE, "g")
    assembler = Assembler(settings(), 0, clock=clock)
    assembler.feed(log(sent[:2]))
    clock.now = TIMEOUT_SECONDS - 1
    assert assembler.idle() == []
    clock.now += 1
    [step] = assembler.idle()
    fault = "incomplete-chunks: group g had 2 of 3 pieces after chunks.timeout (600 s)"
    assert (Tally([step]).bad, step.next_offset, step.state) == ({0: fault, 1: fault}, 2, ChunkState())
    assert Tally(assembler.feed(log(sent, start=2))).values == [VALUE]


@pytest.mark.parametrize(
    ("waited_seconds", "timestamp_ms", "expired"),
    [(86_400, 599_999, []), (599, 10**13, []), (600, 600_000, [0])],
    ids=["reader-behind", "producer-clock-ahead", "both-passed"],
)
def test_on_a_busy_partition_both_clocks_must_pass_the_timeout(waited_seconds, timestamp_ms, expired):
    clock = Clock()
    assembler = Assembler(settings(), 0, clock=clock)
    assembler.feed(log(group(VALUE, "g")[:1]))
    clock.now = waited_seconds
    assert list(Tally(assembler.feed(log(ordinary(b"x"), 1, timestamp_ms))).bad) == expired


@pytest.mark.parametrize(("repeatable", "values"), [(False, [b"late", VALUE]), (True, [b"late"])])
def test_a_late_piece_in_the_same_batch_counts_unless_the_result_must_be_repeatable(repeatable, values):
    clock, sent = Clock(), group(VALUE, "g", 20)
    [step] = Assembler(settings(), 0, clock=clock).feed(log(sent[:1]))
    clock.now = TIMEOUT_SECONDS
    batch = Messages.concat([log(sent[:1]), log([*ordinary(b"late"), sent[1]], 1, 1000 * TIMEOUT_SECONDS)])
    assert (
        Tally(Assembler(settings(), 1, step.state, clock, repeatable=repeatable).feed(batch)).values == values
    )


def test_a_group_whose_pieces_retention_took_does_not_hold_the_replay_for_ever():
    clock = Clock()
    [step] = Assembler(settings(), 0, clock=clock).feed(log(group(VALUE, "g")[:1]))
    clock.now = TIMEOUT_SECONDS
    assert Assembler(settings(), 1, step.state, clock).idle()[-1].state.replay_from is None


def test_replay_ignores_pieces_of_an_attempt_that_was_given_up():
    clock, sent = Clock(), group(VALUE, "g")
    messages = log([sent[0], *group(VALUE, "other")[:1], sent[1], sent[2]])
    assembler = Assembler(settings(), 0, clock=clock)
    assembler.feed(messages[:1])
    clock.now = TIMEOUT_SECONDS
    assembler.idle()
    state = assembler.feed(messages[1:3])[-1].state
    assert Tally(Assembler(settings(), 3, state, clock).feed(messages)).values == []


def test_the_oldest_group_makes_room():
    old, new = (group(bytes(60_000), name, 20_000) for name in ("old", "new"))
    tally = assemble(old[:2] + new, chunks={"pending_size": "64KiB"})
    fault = "incomplete-chunks: group old had 2 of 3 pieces when chunks.pending_size (64 KiB) ran out"
    assert (tally.values, tally.bad) == ([bytes(60_000)], {0: fault, 1: fault})


def test_a_late_resend_keeps_its_group_open():
    clock, sent = Clock(), group(VALUE, "g")
    state = Assembler(settings(), 0, clock=clock).feed(log(sent[:2]))[-1].state
    clock.now = 2 * TIMEOUT_SECONDS
    messages = Messages.concat([log(sent[:2]), log(sent, start=2, timestamp_ms=1000 * clock.now)])
    first = Assembler(settings(), 2, state, clock).feed(messages[:3])
    assembler = Assembler(settings(), 3, stored(first[-1].state), clock)
    rest = assembler.feed(messages[:3]) + assembler.idle() + assembler.feed(messages[3:])
    tally = Tally(first + rest)
    assert (tally.values, tally.bad, tally.repeated) == ([VALUE], {}, 2)


@pytest.mark.parametrize("restart_at", [0, 3])
def test_a_group_that_is_being_sent_again_does_not_make_room(restart_at):
    again, silent = (group(bytes(60_000), name, 20_000) for name in ("again", "silent"))
    limited = settings(chunks={"pending_size": "64KiB"})
    messages = log([again[0], silent[0], again[0], group(bytes(60_000), "new", 30_000)[0], *again[1:]])
    before = Assembler(limited, 0).feed(messages[:restart_at])
    state = before[-1].state if before else ChunkState()
    steps = before + Assembler(limited, restart_at, state).feed(messages)
    assert (Tally(steps).values, list(Tally(steps).bad)) == ([bytes(60_000)], [1, 3])
    assert [step.state.replay_from for step in steps] == [0, 0, 0, 0, 0, None]


def test_empty_pieces_count_against_the_limit():
    sent = [
        (b"", [(HEADER, b"v=1 id=g piece=%d pieces=9999 size=1 manifest=0 crc32=00000000" % n)])
        for n in range(99)
    ]
    assert "pending_size" in assemble(sent, chunks={"pending_size": "16KiB"}).bad[0]


def test_the_state_stays_small():
    done = [piece for n in range(REMEMBERED_GROUPS + 10) for piece in group(b"v", str(n))]
    unfinished = [group(VALUE, str(n))[0] for n in range(MAX_OPEN_GROUPS + 1)]
    steps = Assembler(settings(), 0).feed(log(done + unfinished))
    assert list(Tally(steps).bad) == [len(done)]
    assert (len(steps[-1].state.open), len(steps[-1].state.completed)) == (MAX_OPEN_GROUPS, REMEMBERED_GROUPS)


@pytest.mark.parametrize(("section", "key"), [("limits", "message_size"), ("chunks", "pending_size")])
def test_a_group_over_a_limit_is_refused_without_being_held(section, key):
    [step] = Assembler(settings(**{section: {key: 24}}), 0).feed(log(group(VALUE, "g")[:1]))
    assert Tally([step]).bad == {0: f"over-limit: group g has 25 B, and {section}.{key} is 24 B"}
    assert step.state == ChunkState()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b"v=1 ", b"v=2 new=x ", "version 2, which needs a newer Headrace"),
        (b"id=g", b"id=\n", "cannot be read"),
        (b"piece=0", b"piece=1", "contradict"),
        (b"manifest=0", b"manifest=2", "contradict"),
        (b"size=1", b"size=2", "hold 1 bytes, not 2"),
        (b"size=1", b"size=" + b"9" * 5000, "cannot be read"),
        (b"manifest=0", b"manifest=1", "the manifest is not a valid"),
    ],
)
def test_a_bad_header_is_named(old, new, complaint):
    [(header, value)] = pieces(b"\xff", "g", 10)
    assert complaint in assemble([(value, [(HEADER, header.replace(old, new))])]).bad[0]


def test_changed_pieces_are_dead_letters():
    sent = group(VALUE, "g")
    changed = (bytes(10), sent[0][1])
    assert "came again with other contents" in assemble([sent[0], changed, *sent[1:]]).bad[1]
    tally = assemble([changed, *sent[1:], *sent])
    assert tally.bad == dict.fromkeys(range(3), "malformed: the pieces of group g fail their checksum")
    assert tally.values == [VALUE]


def test_a_newer_state_is_refused():
    with pytest.raises(HeadraceError, match="version 2, which needs a newer Headrace"):
        ChunkState.from_json({"version": 2})
