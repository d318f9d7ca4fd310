"""Copies librdkafka's messages into columns. Only a key or a header becomes a Python object."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import KafkaError
from llvmlite.binding import add_symbol

from headrace.kafka.librdkafka import Message, library, text_of
from headrace.kernels.jit import Ints, as_bytes, gil_kernel, helper, kernel
from headrace.kernels.memory import copy, load
from headrace.kernels.native import (
    INT32,
    INT64,
    NULL,
    POINTER,
    VOID,
    Function,
    address_of,
    c_function,
    memory_at,
)
from headrace.kernels.objects import (
    append,
    bytes_address,
    new_bytes,
    new_list,
    new_objects,
    new_text,
    new_tuple,
    put,
    put_in_tuple,
    retain,
)
from headrace.messages import NO_EPOCH, Messages

Key = tuple[str, int]
"""A topic and a partition."""
Run = tuple[Key, Messages]

_COLUMNS = 4
_SIZES, _OFFSETS, _EPOCHS, _TIMESTAMPS = range(_COLUMNS)
_TOMBSTONE = -1

_MESSAGE_BYTES = ctypes.sizeof(Message)
_ERROR, _TOPIC, _PARTITION, _VALUE, _VALUE_SIZE, _KEY, _KEY_SIZE, _OFFSET = (
    getattr(Message, name).offset for name, *_ in Message._fields_
)

# The words in which librdkafka answers about headers.
_ANSWERS = 4
_HEADER_LIST, _HEADER_NAME, _HEADER_VALUE, _HEADER_SIZE = range(_ANSWERS)
_REPLACE_BAD_BYTES = as_bytes(b"replace\0")


def _function(name: str, result: Any, *parameters: Any) -> Function:
    add_symbol(name, ctypes.cast(getattr(library(), name), ctypes.c_void_p).value)
    return c_function(name, result, *parameters)


_timestamp = _function("rd_kafka_message_timestamp", INT64, POINTER, POINTER)
_leader_epoch = _function("rd_kafka_message_leader_epoch", INT32, POINTER)
_find_headers = _function("rd_kafka_message_headers", INT32, POINTER, POINTER)
_find_header = _function("rd_kafka_header_get_all", INT32, POINTER, INT64, POINTER, POINTER, POINTER)
_destroy = _function("rd_kafka_message_destroy", VOID, POINTER)
_text_size = c_function("strlen", INT64, POINTER)


class Notice(NamedTuple):
    """An error or a partition's end, which comes among the messages. It may have no topic or partition."""

    key: Key
    offset: int
    error: KafkaError


class _OpenRun(NamedTuple):
    key: Key
    first_row: int
    data: list[bytes]


class Poll:
    """The columns of one poll's messages. A fetch gives long runs of one partition."""

    def __init__(self, capacity: int) -> None:
        self.notices: list[Notice] = []
        self._rows = 0
        self._numbers = np.empty((_COLUMNS, capacity), np.int64)
        (self._keys, key_cells), (self._headers, header_cells) = new_objects(capacity), new_objects(capacity)
        self._columns = self._numbers, key_cells, header_cells
        self._answers = np.empty(_ANSWERS, np.int64)
        self._runs: list[_OpenRun] = []

    def take(self, addresses: Ints) -> None:
        """Copy the messages at these addresses."""
        assert self._rows + len(addresses) <= len(self._keys), "the kernel checks no bounds"
        done = 0
        while done < len(addresses):
            done += self._add(addresses[done:])

    def runs(self) -> Iterator[Run]:
        """Each has copies of its columns, so that one that is held keeps no other in memory."""
        stops = [*(run.first_row for run in self._runs), self._rows][1:]
        for (key, first, data), stop in zip(self._runs, stops, strict=True):
            numbers = self._numbers[:, first:stop]
            sizes = np.maximum(numbers[_SIZES], 0)
            ends = sizes.cumsum()
            messages = Messages(
                data=b"".join(data),
                starts=ends - sizes,
                ends=ends,
                is_tombstone=numbers[_SIZES] == _TOMBSTONE,
                partitions=np.full(stop - first, key[1]),
                offsets=numbers[_OFFSETS].copy(),
                timestamps_ms=numbers[_TIMESTAMPS].copy(),
                leader_epochs=numbers[_EPOCHS].copy(),
                keys=self._keys[first:stop].copy(),
                headers=self._headers[first:stop].copy(),
            )
            yield key, messages

    def _add(self, addresses: Ints) -> int:
        """Add the notice or the run that comes first, and return its length."""
        first = Message.from_address(addresses.item(0))
        key = text_of(first.rkt and library().rd_kafka_topic_name(first.rkt)), first.partition
        if first.err:
            reason = text_of(library().rd_kafka_message_errstr(addresses.item(0)))
            self.notices.append(Notice(key, first.offset, KafkaError(first.err, reason)))
            return 1
        data: list[bytes] = []
        count = _read_run(addresses, self._columns, self._rows, id(data), id(None), self._answers)
        if not self._extends_last_run(key, self._rows):
            self._runs.append(_OpenRun(key, self._rows, []))
        self._runs[-1].data.extend(data)
        self._rows += count
        return count

    def _extends_last_run(self, key: Key, row: int) -> bool:
        """The consumer can go back between two calls. Callers look for that at the start of a run."""
        number = self._numbers.item
        return (
            bool(self._runs)
            and self._runs[-1].key == key
            and number(_OFFSETS, row) > number(_OFFSETS, row - 1)
            and number(_EPOCHS, row) >= number(_EPOCHS, row - 1)
        )


@helper
def _field(message: int, at: int, kind: Any) -> int:
    return int(load(memory_at(message, _MESSAGE_BYTES), at, kind))


@helper
def _measure_run(addresses: Ints) -> tuple[int, int]:
    """Return how many messages have the first one's partition, and the size of their values."""
    topic, partition = _field(addresses[0], _TOPIC, np.int64), _field(addresses[0], _PARTITION, np.int32)
    size_bytes = 0
    for index in range(len(addresses)):
        message = addresses[index]
        is_other = (
            _field(message, _TOPIC, np.int64) != topic or _field(message, _PARTITION, np.int32) != partition
        )
        if is_other or _field(message, _ERROR, np.int32):
            return index, size_bytes
        size_bytes += _field(message, _VALUE_SIZE, np.int64)
    return len(addresses), size_bytes


@helper
def _new_header(answers: Ints, none: int) -> int:
    """A name that is not UTF-8 must not make its message unreadable."""
    name, value, header = answers[_HEADER_NAME], answers[_HEADER_VALUE], new_tuple((2,))
    put_in_tuple((header, 0, new_text((name, _text_size((name,)), address_of(_REPLACE_BAD_BYTES)))))
    if value == NULL:
        retain((none,))
    put_in_tuple((header, 1, none if value == NULL else new_bytes((value, answers[_HEADER_SIZE]))))
    return header


@helper
def _put_headers(cells: Ints, row: int, message: int, none: int, answers: Ints) -> None:
    if _find_headers((message, address_of(answers[_HEADER_LIST:]))):
        return
    put(cells, row, new_list((0,)))
    name, value = address_of(answers[_HEADER_NAME:]), address_of(answers[_HEADER_VALUE:])
    index, size = 0, address_of(answers[_HEADER_SIZE:])
    while not _find_header((answers[_HEADER_LIST], index, name, value, size)):
        append(cells[row], _new_header(answers, none))
        index += 1


@gil_kernel
def _read_run(
    addresses: Ints, columns: tuple[Ints, Ints, Ints], first_row: int, data: int, none: int, answers: Ints
) -> int:
    """Return the number of messages. Their values are appended to the list `data`, as one `bytes`."""
    numbers, keys, headers = columns
    count, size_bytes = _measure_run(addresses)
    joined = new_bytes((NULL, size_bytes))
    values, filled = memory_at(bytes_address((joined,)), size_bytes), 0
    append(data, joined)
    for index in range(count):
        message, row = addresses[index], first_row + index
        value, size = _field(message, _VALUE, np.int64), _field(message, _VALUE_SIZE, np.int64)
        copy(values, filled, memory_at(value, size), 0, size)
        filled += size
        numbers[_SIZES, row] = _TOMBSTONE if value == NULL else size
        numbers[_OFFSETS, row] = _field(message, _OFFSET, np.int64)
        numbers[_EPOCHS, row] = max(_leader_epoch((message,)), NO_EPOCH)
        numbers[_TIMESTAMPS, row] = _timestamp((message, NULL))
        key = _field(message, _KEY, np.int64)
        if key != NULL:
            put(keys, row, new_bytes((key, _field(message, _KEY_SIZE, np.int64))))
        _put_headers(headers, row, message, none, answers)
    return count


@kernel
def free_messages(addresses: Ints) -> None:
    for index in range(len(addresses)):
        _destroy((addresses[index],))
