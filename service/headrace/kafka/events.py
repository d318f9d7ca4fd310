"""Separates a consumer's messages from the events that come mixed in with them."""

from itertools import compress
from operator import not_

from confluent_kafka import Message


def split_events(consumed: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the real messages, and those that carry an error or a partition's end."""
    errors = list(map(Message.error, consumed))
    if not any(errors):
        return consumed, []
    return list(compress(consumed, map(not_, errors))), list(compress(consumed, errors))
