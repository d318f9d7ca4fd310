"""Chooses the Format for a topic's settings, or for a stored schema."""

from importlib import import_module

from headrace.config import TopicConfig
from headrace.decode.envelope.format import EnvelopeFormat
from headrace.decode.format import Format
from headrace.features.feature import JOIN_FORMAT, TEXT_KEY, DType, FeatureSet, LogicalType, ReaderSchema
from headrace.features.map_keys import with_keys_of
from headrace.features.select import METADATA_TYPES, is_text_from_kafka, key_features


def typed_features(schema: ReaderSchema) -> FeatureSet:
    """The features, with the logical types that they lost by being stored, as far as the text says."""
    if schema.format == JOIN_FORMAT:
        return schema.features
    config = TopicConfig.model_validate({"format": schema.format, "envelope": schema.envelope})
    available = load_format(config).reader(schema.text).features
    metadata = {source: each for source, each in METADATA_TYPES.items() if source not in available}
    if schema.key and schema.key != TEXT_KEY:
        keys = load_format(
            config.model_copy(update={"format": schema.key.format, "envelope": config.key_envelope})
        )
        available = FeatureSet([*available, *key_features(keys.reader(schema.key.text).features)])
    available = with_keys_of(available, schema.features)
    texts = [each.source for each in schema.features if is_text_from_kafka(each, schema.key == TEXT_KEY)]
    were_bytes = {*texts, *(each.source for each in available if each.dtype == DType.BYTES)}
    times = (
        each.source for each in schema.features if each.source in were_bytes and each.dtype == DType.INT64
    )
    types = (
        dict.fromkeys(texts, LogicalType.TEXT)
        | metadata
        | available.logical_types
        | dict.fromkeys(times, LogicalType.TIMESTAMP_MILLIS)
        | schema.features.logical_types
    )
    return schema.features.with_logical_types(types)


def load_format(config: TopicConfig) -> Format:
    # Protobuf has no wrapper, and has types of its own for decimals and times.
    if config.envelope == "none" or (config.envelope, config.format) == ("connect", "protobuf"):
        return _plain_format(config)
    # Under Debezium, `message_type` names the event and not its row.
    inner = config.model_copy(update={"message_type": None}) if config.envelope == "debezium" else config
    return EnvelopeFormat(config, _plain_format(inner))


def _plain_format(config: TopicConfig) -> Format:
    """Imported on use, so that an Avro topic does not wait for the protobuf library."""
    module = import_module(f"headrace.decode.{config.format}.format")
    loaded: Format = getattr(module, f"{config.format.title()}Format")(config)
    return loaded
