"""The reader schema that a topic's settings give for its dataset."""

from headrace.decode.topic import TopicDecoder
from headrace.features.feature import ReaderSchema
from headrace.messages import Messages
from headrace.sink import Sink


def propose_for(
    sink: Sink, decoder: TopicDecoder, messages: Messages | None = None, sample: Messages | None = None
) -> ReaderSchema | None:
    """It blocks. As `TopicDecoder.propose`, from what the sink has pinned."""
    pinned, is_from_registry = sink.pinned, decoder.config.uses_registry and not decoder.config.schema_paths
    if pinned and is_from_registry and (schema_ids := sink.schemas_for_units()):
        pinned = decoder.with_units_of(pinned, schema_ids)
    return decoder.propose(pinned, messages, sample)
