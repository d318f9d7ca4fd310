"""A partition as a list of messages, and a tally of what an assembler made of them."""

from confluent_kafka import TIMESTAMP_CREATE_TIME, Message

from headrace.chunked.assembler import Assembler
from headrace.chunked.envelope import HEADER, Group
from headrace.chunked.sending import pieces
from headrace.config import TopicConfig
from headrace.messages import Messages


def settings(**keys):
    return TopicConfig.model_validate({"format": "example", **keys})


def group(value, group_id, max_size=10):
    """The (value, headers) of each piece."""
    return [(piece, [(HEADER, header)]) for header, piece in pieces(value, group_id, max_size)]


def as_group(chunks, manifest):
    """One piece with a correct header, whatever the body holds."""
    body = b"".join([*chunks, manifest])
    return [(body, [(HEADER, Group.of("g", [body], len(manifest), len(body) + 1).header(0))])]


def ordinary(value):
    return [(value, None)]


def log(sent, start=0, timestamp_ms=0):
    timestamp = (TIMESTAMP_CREATE_TIME, timestamp_ms)
    return [
        Message(
            topic="t", partition=3, offset=offset, key=b"k", value=value, headers=headers, timestamp=timestamp
        )
        for offset, (value, headers) in enumerate(sent, start)
    ]


class Tally:
    def __init__(self, steps):
        self.messages = [message for step in steps for message in step.messages.raw]
        self.values = [message.value() for message in self.messages]
        self.bad = {message.offset(): str(fault) for step in steps for message, fault in step.bad}
        self.repeated = sum(step.repeated for step in steps)
        self.accounted = sum(
            len(step.messages) + len(step.bad) + step.merged + step.repeated for step in steps
        )


def assemble(sent, **keys):
    return Tally(Assembler(settings(**keys), 0).feed(Messages(log(sent))))
