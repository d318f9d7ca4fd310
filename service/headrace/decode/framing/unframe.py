"""Splits messages into the name of a writer schema and a body."""

import numpy as np

from headrace.config import TopicConfig
from headrace.decode.envelope.unwrap import unwrap_payloads
from headrace.decode.format import SKIP, Bodies
from headrace.decode.framing.apicurio import unframe_apicurio
from headrace.decode.framing.confluent import unframe_confluent
from headrace.decode.framing.container import unframe_containers
from headrace.decode.framing.glue import unframe_glue
from headrace.decode.framing.length_prefixed import unframe_length_prefixed
from headrace.decode.framing.single_object import unframe_single_object
from headrace.decode.framing.unframed import Unframed, WriterKey
from headrace.messages import Messages


def _unframe_nothing(unframed: Unframed, messages: Messages, config: TopicConfig) -> None:
    unframed.index_of(WriterKey("configured"))


_FRAMINGS = {
    "confluent": unframe_confluent,
    "apicurio": unframe_apicurio,
    "glue": unframe_glue,
    "single-object": unframe_single_object,
    "container": unframe_containers,
    "length-prefixed": unframe_length_prefixed,
    "none": _unframe_nothing,
}


def unframe(messages: Messages, config: TopicConfig) -> Unframed:
    messages = messages.compact()
    plans = np.where(messages.is_tombstone, SKIP, 0)
    bodies = Bodies(messages.data, messages.starts.copy(), messages.ends, plans, np.ones_like(plans))
    unframed = Unframed(bodies, bodies.reject_oversized(config.limits))
    _FRAMINGS[config.framing](unframed, messages, config)
    if config.format == "json" and config.envelope != "none" and not config.uses_registry:
        unwrap_payloads(unframed)
    unframed.bodies.may_hold_several = config.part != "key" and config.envelope == "none"
    return unframed
