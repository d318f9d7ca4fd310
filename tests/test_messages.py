"""Messages against plain lists."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import Fault, Reason
from headrace.messages import NO_TIMESTAMP, BadMessages, Messages

optional_bytes = st.none() | st.binary(max_size=5)
headers = st.none() | st.lists(st.tuples(st.sampled_from("ab"), optional_bytes), min_size=1, max_size=3)
numbers = st.integers(0, 2**62)
rows = st.lists(
    st.tuples(optional_bytes, optional_bytes, headers, numbers, numbers, numbers, numbers), max_size=8
)
NAMES = ("keys", "headers", "partitions", "offsets", "timestamps_ms", "leader_epochs")


def build(given_rows):
    values, *columns = ([row[index] for row in given_rows] for index in range(1 + len(NAMES)))
    return Messages.of(values, **dict(zip(NAMES, columns, strict=True)))


def as_rows(messages):
    return list(zip(messages.values, *(getattr(messages, name).tolist() for name in NAMES), strict=True))


@given(rows, st.data())
def test_a_selection_holds_what_a_list_would(given_rows, data):
    span = data.draw(st.slices(len(given_rows)))
    indexes = data.draw(st.permutations(range(len(given_rows))))[span]
    for chosen, expected in ((span, given_rows[span]), (indexes, [given_rows[each] for each in indexes])):
        selection = build(given_rows)[chosen]
        assert as_rows(selection) == as_rows(selection.compact()) == expected
        assert len(selection.compact().data) == sum(len(row[0] or b"") for row in expected)


@given(st.lists(st.tuples(rows, st.slices(8)), max_size=4))
def test_selections_are_concatenated(parts):
    whole = Messages.concat(build(given_rows)[span] for given_rows, span in parts)
    assert as_rows(whole) == [row for given_rows, span in parts for row in given_rows[span]]


def test_values_alone_will_do():
    assert as_rows(Messages.of([b"", None])) == [
        (b"", None, None, 0, 0, NO_TIMESTAMP, -1),
        (None, None, None, 0, 1, NO_TIMESTAMP, -1),
    ]


def test_the_last_header_of_a_name_counts():
    messages = Messages.of([b""] * 3, headers=[[("a", b"1"), ("a", b"2")], None, [("b", b"3")]])
    assert list(messages.header_values("a")) == [(0, b"2")]


def test_bad_messages_keep_their_faults():
    cut, wrong = Fault(Reason.TRUNCATED, "cut"), Fault(Reason.MALFORMED, "wrong")
    bad = BadMessages.among(Messages.of([b"x"] * 4, offsets=np.arange(10, 14)), {1: cut, 2: wrong, 3: cut})
    assert list(bad[[2, 1]]) == [(0, 13, cut), (0, 12, wrong)]
    assert bad.reasons == {Reason.TRUNCATED: 2, Reason.MALFORMED: 1}
