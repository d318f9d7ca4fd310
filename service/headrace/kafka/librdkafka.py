"""The public API of the C library under confluent-kafka, for what the binding leaves out or does slowly."""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from confluent_kafka import cimpl

_TABLE_ROW = re.compile(r"^(\S+) *\| +([CP*]) +\|([^|]*)\|", re.MULTILINE)
_SCOPES = {"C": "consumer", "P": "producer", "*": "any"}


class Property(NamedTuple):
    scope: str
    choices: list[str]


class Message(Structure):
    _fields_ = (
        ("err", c_int),
        ("rkt", c_void_p),
        ("partition", c_int32),
        ("payload", c_void_p),
        ("len", c_size_t),
        ("key", c_void_p),
        ("key_len", c_size_t),
        ("offset", c_int64),
    )


class Partition(Structure):
    _fields_ = (
        ("topic", c_char_p),
        ("partition", c_int32),
        ("offset", c_int64),
        ("metadata", c_void_p),
        ("metadata_size", c_size_t),
        ("opaque", c_void_p),
        ("err", c_int),
        ("reserved", c_void_p),
    )


class PartitionList(Structure):
    _fields_ = (("cnt", c_int), ("size", c_int), ("elems", POINTER(Partition)))


class TopicMetadata(Structure):
    _fields_ = (("topic", c_char_p), ("partition_cnt", c_int))


class Metadata(Structure):
    _fields_ = (
        ("broker_cnt", c_int),
        ("brokers", c_void_p),
        ("topic_cnt", c_int),
        ("topics", POINTER(TopicMetadata)),
    )


CALLBACK_TYPES = {
    "error": CFUNCTYPE(None, c_void_p, c_int, c_char_p, c_void_p),
    "log": CFUNCTYPE(None, c_void_p, c_int, c_char_p, c_char_p),
    "stats": CFUNCTYPE(c_int, c_void_p, c_char_p, c_size_t, c_void_p),
    "rebalance": CFUNCTYPE(None, c_void_p, c_int, POINTER(PartitionList), c_void_p),
    "offset_commit": CFUNCTYPE(None, c_void_p, c_int, c_void_p, c_void_p),
    "oauthbearer_token_refresh": CFUNCTYPE(None, c_void_p, c_char_p, c_void_p),
}

# Each function's result and parameters, as rdkafka.h declares them after the prefix `rd_kafka_`.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **{f"conf_set_{name}_cb": (None, c_void_p, kind) for name, kind in CALLBACK_TYPES.items()},
    "assign": (c_int, c_void_p, c_void_p),
    "assignment_lost": (c_int, c_void_p),
    "commit": (c_int, c_void_p, c_void_p, c_int),
    "conf": (c_void_p, c_void_p),
    "conf_destroy": (None, c_void_p),
    "conf_enable_sasl_queue": (None, c_void_p, c_int),
    "conf_new": (c_void_p,),
    "conf_properties_show": (None, c_void_p),
    "conf_set": (c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t),
    "consume_batch_queue": (ctypes.c_ssize_t, c_void_p, c_int, c_void_p, c_size_t),
    "consumer_close": (c_int, c_void_p),
    "destroy_flags": (None, c_void_p, c_int),
    "error_code": (c_int, c_void_p),
    "error_destroy": (None, c_void_p),
    "error_is_fatal": (c_int, c_void_p),
    "error_is_retriable": (c_int, c_void_p),
    "error_string": (c_char_p, c_void_p),
    "fatal_error": (c_int, c_void_p, c_char_p, c_size_t),
    "incremental_assign": (c_void_p, c_void_p, c_void_p),
    "incremental_unassign": (c_void_p, c_void_p, c_void_p),
    "last_error": (c_int,),
    "mem_malloc": (c_void_p, c_void_p, c_size_t),
    "message_errstr": (c_char_p, c_void_p),
    "metadata": (c_int, c_void_p, c_int, c_void_p, c_void_p, c_int),
    "metadata_destroy": (None, c_void_p),
    "name": (c_char_p, c_void_p),
    "new": (c_void_p, c_int, c_void_p, c_char_p, c_size_t),
    "oauthbearer_set_token": (
        *(c_int, c_void_p, c_char_p, c_int64, c_char_p),
        *(POINTER(c_char_p), c_size_t, c_char_p, c_size_t),
    ),
    "oauthbearer_set_token_failure": (c_int, c_void_p, c_char_p),
    "pause_partitions": (c_int, c_void_p, c_void_p),
    "poll_set_consumer": (c_int, c_void_p),
    "position": (c_int, c_void_p, c_void_p),
    "queue_destroy": (None, c_void_p),
    "queue_get_consumer": (c_void_p, c_void_p),
    "rebalance_protocol": (c_char_p, c_void_p),
    "resume_partitions": (c_int, c_void_p, c_void_p),
    "sasl_background_callbacks_enable": (c_void_p, c_void_p),
    "seek_partitions": (c_void_p, c_void_p, c_void_p, c_int),
    "set_log_queue": (c_int, c_void_p, c_void_p),
    "subscribe": (c_int, c_void_p, c_void_p),
    "topic_destroy": (None, c_void_p),
    "topic_name": (c_char_p, c_void_p),
    "topic_new": (c_void_p, c_void_p, c_char_p, c_void_p),
    "topic_partition_get_leader_epoch": (c_int32, POINTER(Partition)),
    "topic_partition_list_add": (POINTER(Partition), c_void_p, c_char_p, c_int32),
    "topic_partition_list_destroy": (None, c_void_p),
    "topic_partition_list_new": (POINTER(PartitionList), c_int),
    "topic_partition_set_leader_epoch": (None, POINTER(Partition), c_int32),
    "unsubscribe": (c_int, c_void_p),
}


@cache
def library() -> ctypes.CDLL:
    """Opening the binding, not librdkafka by name, finds the copy that its clients use."""
    opened = ctypes.CDLL(cimpl.__file__)
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(opened, f"rd_kafka_{name}")
        function.restype, function.argtypes = result, parameters
    return opened


def text_of(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


@cache
def known_properties() -> dict[str, Property]:
    """Asked of the installed library, so that the list cannot go stale."""
    return {
        name: Property(_SCOPES[scope], choices.strip().split(", "))
        for name, scope, choices in _TABLE_ROW.findall(_property_table())
    }


def _property_table() -> str:
    libc = ctypes.CDLL(None)
    libc.open_memstream.restype = ctypes.c_void_p
    text, size = ctypes.c_char_p(), ctypes.c_size_t()
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    library().rd_kafka_conf_properties_show(stream)
    libc.fclose(stream)
    table = ctypes.string_at(text, size.value).decode()
    libc.free(text)
    return table
