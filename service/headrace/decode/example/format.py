"""Examples, as the topic decoder sees them."""

from collections.abc import Collection
from typing import Any

from headrace.config import Limits, TopicConfig
from headrace.decode.defaults import null_default
from headrace.decode.example import declared
from headrace.decode.example.decoder import ExampleDecoder
from headrace.decode.format import SchemaSource, read_schema_text
from headrace.errors import SchemaError
from headrace.features.layout import Layout
from headrace.features.places import collect_features


class ExampleReader:
    def __init__(self, keys: list[declared.Key]) -> None:
        self.keys = keys
        self.features = collect_features(feature for key in keys for feature in key.features())
        self.text = declared.to_text(keys)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """A key that may be missing is null or empty in older rows."""
        return {
            feature.name: null_default(feature)
            for key in self.keys
            for feature in key.features()
            if key.count != declared.ONE and feature.name not in existing
        }

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> ExampleDecoder:
        return ExampleDecoder(self.keys, layout, limits)


class ExampleFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._paths = config.schema_paths

    def configured(self) -> ExampleReader | None:
        keys = []
        for path in self._paths:
            try:
                keys += declared.keys_in_yaml(read_schema_text(path))
            except SchemaError as error:
                raise SchemaError(f"{path}: {error}") from None
        return ExampleReader(keys) if keys else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> ExampleReader:
        return ExampleReader(declared.keys_in_example(body or b""))

    def reader(self, text: str) -> ExampleReader:
        return ExampleReader(declared.from_text(text))
