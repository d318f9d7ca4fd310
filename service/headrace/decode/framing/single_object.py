"""Avro's single-object encoding: a marker, then the writer schema's fingerprint."""

import numpy as np

from headrace.config import TopicConfig
from headrace.decode.framing.unframed import ByteReader, Unframed, WriterKey, strip_prefixes
from headrace.errors import Fault, Reason
from headrace.messages import Messages

MARKER = b"\xc3\x01"
_FINGERPRINT_BYTES = 8


def unframe_single_object(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    strip_prefixes(unframed, np.full(len(messages), len(MARKER) + _FINGERPRINT_BYTES), _parse, [MARKER])


def _parse(prefix: bytes) -> WriterKey:
    cursor = ByteReader(prefix, "the single-object prefix")
    if cursor.take(len(MARKER)) != MARKER:
        raise Fault(Reason.WRONG_FRAMING, "it does not start with the single-object marker C3 01")
    return WriterKey("fingerprint", cursor.take(_FINGERPRINT_BYTES))
