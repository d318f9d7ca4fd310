"""A stream of impressions, and a decoder for it."""

from headrace.config import TopicConfig
from headrace.decode.topic import TopicDecoder
from headrace.features.arrow import ArrowConverter
from tests.decode.support import messages, save
from tests.ingest.rig import encode

NOON_MS = 1_767_268_800_000  # 2026-01-01T12:00:00Z
HOUR_MS = 3_600_000

SHOWN_AT = {"type": "long", "logicalType": "timestamp-millis"}
PLACE = {"type": "record", "name": "Place", "fields": [{"name": "country", "type": "string"}]}
FIELDS = {
    "id": "long",
    "user": ["null", "string"],
    "shown_at": ["null", SHOWN_AT],
    "is_bot": "boolean",
    "price": "double",
    "code": "string",
    "place": PLACE,
    "recent": {"type": "array", "items": "long"},
}


def schema_of(fields):
    return {"type": "record", "name": "Row", "fields": [{"name": k, "type": v} for k, v in fields.items()]}


SCHEMA = schema_of(FIELDS)


def impression(id, **fields):
    usual = {"user": f"u{id % 7}", "shown_at": NOON_MS + id * HOUR_MS, "is_bot": False, "price": id / 2}
    return {"id": id, **usual, "code": str(id), "place": {"country": "US"}, "recent": [id, 1]} | fields


def values(rows, schema=SCHEMA):
    return [encode(row, schema) for row in rows]


def decoder(folder, schema=SCHEMA, **settings):
    config = TopicConfig(framing="none", schema=save(folder, schema), **settings)
    topic = TopicDecoder("events", config, None)
    topic.adopt(topic.propose(None))
    return topic


def run(folder, rows, schema=SCHEMA, **settings):
    return decoder(folder, schema, **settings).decode(messages(*values(rows, schema)))


def arrow(decoded):
    return ArrowConverter(decoded.batch.features, "test").convert(decoded.batch)


def column(decoded, name):
    return arrow(decoded)[name].to_pylist()


def use_impressions(rig, **settings):
    rig.topic_settings.update(schema=str(save(rig.folder, SCHEMA)), **settings)


def as_rows(batches):
    """Of NumPy batches, with plain values."""
    rows = []
    for batch in batches:
        lists = {
            name: each.to_list() if isinstance(each, tuple) else each.tolist() for name, each in batch.items()
        }
        rows += [dict(zip(lists, each, strict=True)) for each in zip(*lists.values(), strict=True)]
    return rows
