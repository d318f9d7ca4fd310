"""Which settings would read messages that the present ones cannot."""

from collections import Counter

from headrace.config import TopicConfig
from headrace.decode.framing import confluent, container, single_object
from headrace.messages import Headers, Messages

_GLUE_PREFIXES = (b"\x03\x00", b"\x03\x05")


def likely_framing(messages: Messages, config: TopicConfig) -> str:
    """A sentence on what the bytes look like. It is advice for a person, and never acted on."""
    pairs = zip(messages.values, messages.headers, strict=True)
    guesses = Counter(_looks_like(value, headers) for value, headers in pairs if value is not None)
    return (
        f"The messages look like {guesses.most_common(1)[0][0]}." if guesses else "There are only tombstones."
    )


def _looks_like(value: bytes, headers: Headers | None) -> str:
    names = {name for name, _ in headers or ()}
    for kind in ("global", "content"):
        if f"apicurio.value.{kind}Id" in names:
            return f"`framing: apicurio` with `apicurio: {{id_in: header, id_kind: {kind}}}`"
    if value.startswith(container.MAGIC):
        return "`framing: container`"
    if value.startswith(single_object.MARKER):
        return "`framing: single-object`"
    if value.startswith(bytes(1 + confluent.ID_BYTES)) and confluent.HEADER not in names:
        return "`framing: apicurio` with `apicurio: {id_bytes: 8}`"
    if value.startswith(bytes(2)) or confluent.HEADER in names:
        return "`framing: confluent`; if that is set, check `format` and that this is the producers' registry"
    if value.lstrip().startswith(b"{"):
        return "`format: json` with `framing: none`"
    if value.startswith(_GLUE_PREFIXES):
        return "AWS Glue's framing, which Headrace does not read"
    return "`framing: none`, which needs the writer's schema in `schema`"
