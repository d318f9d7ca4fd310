"""The limit: confluent-kafka takes the messages and drops them, with Headrace's own tuning."""

import uuid
from collections.abc import Iterator

from confluent_kafka import Consumer, Message

from benchmarks.peers.job import Job, serve
from headrace.kafka.properties import member_properties

BATCH = 1024


def batches(job: Job) -> Iterator[list[Message]]:
    properties = member_properties(job.config["kafka"], uuid.uuid4().hex)
    consumer = Consumer(properties | {"auto.offset.reset": "earliest", "enable.partition.eof": "false"})
    consumer.subscribe([job.topic])
    left = job.messages
    while left:
        messages = consumer.consume(min(BATCH, left), 0.05)
        left -= len(messages)
        yield messages
    consumer.close()


if __name__ == "__main__":
    serve(lambda job: sum(map(len, batches(job))))
