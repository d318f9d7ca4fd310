"""The pipeline alone, with no broker and no store."""

from unittest.mock import Mock

import pytest

from headrace.errors import BadMessage, HeadraceError, Outage
from headrace.messages import Messages
from headrace.pipeline.pipeline import Pipeline
from headrace.pipeline.policy import ErrorPolicy, StartupGuard
from headrace.pipeline.reassembly import Reassembler
from headrace.shards.dataset import Dataset
from tests.chunked.kafka_log import group, log, ordinary
from tests.decode.support import decoder_for, save
from tests.ingest.rig import BAD, SCHEMA, events
from tests.shards.writing import TOPIC, decoded, pinned_writer, write


@pytest.fixture
def pipeline_for(tmp_path):
    def build(wrap=lambda decode: decode, for_dataset=True, schema=SCHEMA, **config):
        decoder = decoder_for(framing="none", schema=str(save(tmp_path, schema)), **config)
        policy, guard = (
            ErrorPolicy("t", decoder.config),
            StartupGuard("t", decoder.config, for_dataset=for_dataset),
        )
        return Pipeline(Reassembler(decoder.config, {}), wrap(decoder.decode), policy, guard)

    return build


def outputs(pipeline, messages):
    pipeline.feed(messages)
    return iter(pipeline.next_output, None)


def ids(output):
    rows = output.decoded.batch["id"].values[output.decoded.row_messages < len(output.messages)]
    return rows.tolist()


def test_an_outage_in_decoding_loses_and_repeats_nothing(pipeline_for):
    def two_at_a_time_between_outages(decode):
        outage = Outage("registry", "away")
        fails = Mock(side_effect=[outage, None, outage, outage, None, None])
        return lambda messages: fails() or decode(messages[:2])

    pipeline, found, outages = pipeline_for(two_at_a_time_between_outages), [], 0
    pipeline.feed(Messages.of(events(range(5))))
    while len(found) < 5:
        try:
            found += ids(pipeline.next_output())
        except Outage:
            outages += 1
    assert (found, outages, pipeline.next_output()) == ([0, 1, 2, 3, 4], 3, None)


def test_a_stop_comes_after_all_that_precedes_it_and_stays(pipeline_for):
    pipeline = pipeline_for(on_error="stop")
    first = next(outputs(pipeline, Messages.of([*events([0]), None, BAD, *events([3])], partitions=2)))
    assert (ids(first), first.messages.next_offset, len(first.bad)) == ([0], 2, 0)
    for _ in range(2):
        with pytest.raises(BadMessage, match=r"t\[2\] offset 2: truncated"):
            pipeline.next_output()


def test_chunks_of_several_partitions_are_merged_in_the_streams_order(pipeline_for):
    [one, two] = events([1, 2], note="long enough to split")
    ones, twos = group(one, "g", 15), group(two, "g", 15)
    sent = log([ones[0], twos[0], *ordinary(events([0])[0]), twos[1], ones[1]])
    mixed = Messages.of(
        sent.values, headers=sent.headers, partitions=[0, 1, 0, 1, 0], offsets=[0, 0, 1, 1, 2]
    )
    found = list(outputs(pipeline_for(), mixed))
    assert [ids(each) for each in found if each.decoded] == [[0], [2], [1]]
    assert [offset for each in found for offset in each.messages.offsets] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("for_dataset", [True, False])
def test_the_guard_stops_at_exactly_a_thousand_bad_messages(pipeline_for, for_dataset):
    pipeline = pipeline_for(for_dataset=for_dataset)
    assert sum(len(each.bad) for each in outputs(pipeline, Messages.of([BAD, None] * 999))) == 999
    with pytest.raises(HeadraceError, match=r"1,000 messages.*Partition 0, offset 0: truncated"):
        list(outputs(pipeline, Messages.of([BAD, *events([0])])))


def test_only_a_new_dataset_counts_bad_chunks_against_its_settings(pipeline_for):
    [(value, [(name, _)])] = group(b"x", "g")
    pieces = log([(value, [(name, b"nonsense")])] * 1000)
    assert sum(len(each.bad) for each in outputs(pipeline_for(for_dataset=False), pieces)) == 1000
    with pytest.raises(HeadraceError, match="none is good"):
        list(outputs(pipeline_for(), pieces))


def test_stored_dead_letters_can_go_through_it_again(pipeline_for, tmp_path):
    write(pinned_writer(tmp_path), decoded(range(3), bad={1, 2}))
    dataset = Dataset(tmp_path / TOPIC)
    letters = [letter for file in dataset.dead_letter_files() for letter in dataset.dead_letters(file)]
    messages = Messages.of([each.value for each in letters], offsets=[each.offset for each in letters])
    two_bytes = {"type": "fixed", "name": "Pair", "size": 2}
    [output] = outputs(pipeline_for(schema=two_bytes), messages)
    assert output.decoded.batch["value"].to_list() == [b"\xff1", b"\xff2"]
    assert (output.messages.offsets.tolist(), len(output.bad)) == ([1, 2], 0)
