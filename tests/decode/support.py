import json

from headrace.config import TopicConfig
from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.messages import Messages


def messages(*values):
    """Each is a value, or a pair of a value and its headers."""
    pairs = [value if isinstance(value, tuple) else (value, None) for value in values]
    return Messages.of(
        [value for value, _ in pairs],
        partitions=3,
        offsets=range(100, 100 + len(pairs)),
        timestamps_ms=range(5000, 5000 + len(pairs)),
        headers=[headers for _, headers in pairs],
    )


def prefixed(schema_id, body):
    return b"\0" + schema_id.to_bytes(4) + body


def save(folder, schema, name="reader.avsc"):
    (folder / name).write_text(json.dumps(schema))
    return folder / name


def decoder_for(sample=None, registry=None, grace_seconds=0, **config):
    if client := registry and Registry(registry.properties):
        client.grace_seconds = grace_seconds
    decoder = TopicDecoder("events", TopicConfig(**config), client)
    if reader := decoder.propose(None, sample):
        decoder.adopt(reader)
    return decoder


def decode(sample, registry=None, **config):
    return decoder_for(sample, registry, **config).decode(sample)


def reasons(decoded):
    return {index: fault.reason for index, fault in decoded.faults.items()}


def exactly(rows):
    """Rows in a form whose comparison tells 0 from 0.0 and -0.0, and finds NaN equal to itself."""
    return [{name: repr(value) for name, value in row.items()} for row in rows]


def rows_of(result):
    lists = {name: column.to_list() for name, column in result.columns.items()}
    return [{name: values[row] for name, values in lists.items()} for row in range(len(result.indexes))]
