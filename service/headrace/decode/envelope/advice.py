"""Notices messages that have an envelope which the topic's settings do not name."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from headrace.config import TopicConfig
from headrace.decode.framing.unframe import unframe
from headrace.decode.json.parsing import parse_json
from headrace.errors import Fault
from headrace.features.feature import FeatureSet
from headrace.messages import Messages

_MOST_SAMPLES = 20
_EVENT_FIELDS = frozenset({"before", "after", "op"})
_WRAPPER_FIELDS = frozenset({"schema", "payload"})
_CHANGES = "these messages look like Debezium's change events. To store the rows in them, set"
_WRAPPED = "these messages have Kafka Connect's `schema` and `payload`. To store the payloads, set"


def envelope_warnings(config: TopicConfig, features: FeatureSet, messages: Messages) -> Iterator[str]:
    if config.envelope == "debezium":
        return
    documents = list(_json_documents(config, messages[:_MOST_SAMPLES])) if config.format == "json" else []
    payloads = [each["payload"] for each in documents if _is_wrapper(each)]
    fields = {feature.source.partition(".")[0] for feature in features}
    if fields >= _EVENT_FIELDS or any(map(_is_event, documents + payloads)):
        yield f"{_CHANGES} `envelope: debezium`, with a new output.path if the dataset exists"
    elif payloads and config.envelope == "none":
        yield f"{_WRAPPED} `envelope: connect`, with a new output.path if the dataset exists"


def _json_documents(config: TopicConfig, messages: Messages) -> Iterator[Any]:
    bodies = unframe(messages, config).bodies
    for start, end in zip(bodies.starts.tolist(), bodies.ends.tolist(), strict=True):
        with suppress(Fault):
            yield parse_json(bodies.data[start:end])


def _is_wrapper(document: Any) -> bool:
    is_pair = isinstance(document, dict) and document.keys() == _WRAPPER_FIELDS
    schema = document["schema"] if is_pair else ()
    return schema is None or (isinstance(schema, dict) and "type" in schema)


def _is_event(document: Any) -> bool:
    """A converter may leave out a null `before` or `after`."""
    if not isinstance(document, dict):
        return False
    has_row = any(isinstance(document.get(name), dict) for name in ("before", "after"))
    return document.keys() >= _EVENT_FIELDS or (has_row and document.get("op") in ("c", "u", "d", "r"))
