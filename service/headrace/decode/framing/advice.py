"""Which settings would read messages that the present ones cannot."""

import codecs
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from headrace.config import TopicConfig
from headrace.config.topic import ApicurioConfig, Format, Framing
from headrace.decode.envelope.advice import envelope_warnings
from headrace.decode.format import SKIP
from headrace.decode.framing import apicurio, confluent, container, glue, single_object
from headrace.decode.framing.unframe import unframe
from headrace.decode.framing.unframed import ByteReader
from headrace.errors import Fault
from headrace.features.feature import FeatureSet
from headrace.messages import Headers, Messages

_MOST_SAMPLES = 200
_MOST_RECORDS = 1000
_JSON_STARTS = (b'{"', b"{}", b"[{")
_JSON_START_BYTES = 64
_GLUE_STARTS = (glue.HEADER_VERSION + glue.UNCOMPRESSED, glue.HEADER_VERSION + glue.ZLIB)
_ID_PREFIX_BYTES, _GUID_PREFIX_BYTES = 1 + confluent.ID_BYTES, 1 + confluent.GUID_BYTES
_AVRO_ONLY: tuple[Framing, ...] = ("apicurio", "single-object", "container")


class Guess(NamedTuple):
    framing: Framing
    apicurio: tuple[tuple[str, str | int], ...] = ()
    """The keys under `apicurio` that the bytes reveal."""


def likely_framing(messages: Messages, config: TopicConfig) -> str:
    """What to change or check, given the bytes. It is advice for a person, and never acted on."""
    messages = messages[~messages.is_tombstone][:_MOST_SAMPLES]
    if not len(messages):
        return "There are only tombstones."
    pairs = zip(messages.values, messages.headers, strict=True)
    [(guess, _)] = Counter(
        guess_framing(value or b"", headers, config) for value, headers in pairs
    ).most_common(1)
    ids = config.apicurio.model_copy(update=dict(guess.apicurio))
    framed = config.model_copy(update={"framing": guess.framing, "apicurio": ids})
    bodies = framed_bodies(messages, framed)
    formats = possible_formats(bodies, framed)
    likely = framed.model_copy(update={"format": formats[0]})
    envelopes = [
        f"{each[0].upper()}{each[1:]}." for each in envelope_warnings(likely, FeatureSet(()), messages)
    ]
    if changes := _changes(config, likely, formats):
        needs = "" if envelopes and not likely.uses_registry else _needs(config, likely)
        return " ".join([f"The messages look like {' with '.join(changes)}{needs}.", *envelopes])
    return " ".join(["The framing looks right.", *(envelopes or [_what_else(config)])])


def guess_framing(value: bytes, headers: Headers | None, config: TopicConfig) -> Guess:
    names = {name for name, _ in headers or ()}
    if confluent.HEADER in names:
        return Guess("confluent")
    if _is_json(value) and not _is_json(value[1:]):  # A length prefix can be a space or a bracket.
        return Guess("none")
    for kind in ("global", "content"):
        if apicurio.id_header(ApicurioConfig(id_kind=kind), config.part) in names:
            return Guess("apicurio", (("id_in", "header"), ("id_kind", kind)))
    if value.startswith(container.MAGIC):
        return Guess("container")
    if value.startswith(single_object.MARKER):
        return Guess("single-object")
    return _guess_by_id(value, config) or Guess("length-prefixed" if _has_length(value, config) else "none")


def _guess_by_id(value: bytes, config: TopicConfig) -> Guess | None:
    """Registries count from 1, so the first bytes of an id are zeros."""
    if value.startswith(bytes(_ID_PREFIX_BYTES)):
        return Guess("apicurio", (("id_in", "value"), ("id_bytes", apicurio.HEADER_ID_BYTES)))
    if value.startswith(bytes(2)) and len(value) >= _ID_PREFIX_BYTES:
        if config.framing == "apicurio" and not _is_json(value[_ID_PREFIX_BYTES:]):  # The bytes are the same.
            return Guess("apicurio", (("id_in", "value"), ("id_bytes", confluent.ID_BYTES)))
        return Guess("confluent")
    if len(value) < _GUID_PREFIX_BYTES:
        return None
    if value[0] == confluent.GUID_MAGIC:
        return Guess("confluent")
    return Guess("glue") if value.startswith(_GLUE_STARTS) else None


def _has_length(value: bytes, config: TopicConfig) -> bool:
    """Other bytes often pass for several records, so those count only where the framing is set already."""
    cursor = ByteReader(value, "a record")
    with suppress(Fault):
        for _ in range(_MOST_RECORDS if config.framing == "length-prefixed" else 1):
            signed = cursor.long()
            record = cursor.take(2 * signed if signed >= 0 else -2 * signed - 1)  # A length has no sign.
            if cursor.at_end:
                return bool(record)
    return False


def _is_json(body: bytes) -> bool:
    """Only its start is looked at, since JSON that is cut short or invalid is still meant as JSON."""
    start = body[:_JSON_START_BYTES].removeprefix(codecs.BOM_UTF8)
    return b"".join(start.split()).startswith(_JSON_STARTS)


def framed_bodies(messages: Messages, framed: TopicConfig) -> list[bytes]:
    bodies = unframe(messages, framed.model_copy(update={"format": "avro"})).bodies
    spans = zip(bodies.starts.tolist(), bodies.ends.tolist(), bodies.plans.tolist(), strict=True)
    return [bodies.data[start:end] for start, end, plan in spans if plan != SKIP]


def possible_formats(bodies: list[bytes], framed: TopicConfig) -> tuple[Format, ...]:
    """Those that the bodies may be in. Bytes do not tell the binary formats apart."""
    if framed.framing in _AVRO_ONLY:
        return ("avro",)
    if 2 * sum(map(_is_json, bodies)) > len(bodies):
        return ("json",)
    binary: tuple[Format, ...] = ("avro", "protobuf", *(() if framed.uses_registry else ("example",)))
    return (framed.format,) if framed.format in binary or not bodies else binary


def _changes(config: TopicConfig, likely: TopicConfig, formats: tuple[Format, ...]) -> list[str]:
    changes = []
    if likely.format != config.format:
        changes.append(" or ".join(f"`format: {each}`" for each in formats))
    if likely.framing != config.framing:
        changes.append(f"`framing: {likely.framing}`")
    if ids := [f"{key}: {value}" for key, value in likely.apicurio if value != getattr(config.apicurio, key)]:
        changes.append(f"`apicurio: {{{', '.join(ids)}}}`")
    return changes


def _needs(config: TopicConfig, likely: TopicConfig) -> str:
    if likely.uses_registry:
        is_same = config.uses_registry and (config.framing == "glue") == (likely.framing == "glue")
        return "" if is_same else ", which needs the producers' registry"
    if likely.framing == "container" or likely.format == "example":
        return ""
    if not config.schema_paths:
        return ", which needs the writer's schema in `schema`"
    return "" if likely.format == config.format else ", and a `schema` for that format"


def _what_else(config: TopicConfig) -> str:
    keys = {
        "format": config.format != "json" and config.framing not in _AVRO_ONLY,
        "schema": bool(config.schema_paths) or config.format != "example",
        "message_type": config.format == "protobuf" or config.uses_registry or bool(config.message_type),
        "apicurio.id_kind": config.framing == "apicurio" and config.apicurio.id_in == "value",
        "envelope": config.format == "json" or config.envelope != "none",
        "key": config.key is not None,
    }
    *others, last = [
        *(f"`{key}`" for key, matters in keys.items() if matters),
        *(["that this is the producers' registry"] if config.uses_registry else []),
    ]
    return f"Check {', '.join(others)} and {last}." if others else f"Check {last}."
