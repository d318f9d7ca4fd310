"""The Format and Reader of a topic with an envelope. They wrap those of the topic's own format."""

from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, Self, cast

from headrace.config import Limits, TopicConfig
from headrace.decode.envelope.changes import OP, ChangeDecoder
from headrace.decode.envelope.dialect import Dialect, RowSchema
from headrace.decode.envelope.unwrap import row_text, why_no_schema
from headrace.decode.format import BodyDecoder, Format, GrownSchema, Reader, SamplingFormat, SchemaSource
from headrace.errors import Fault, OtherType, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import FeatureSet


class EnvelopeReader:
    """It holds a reader of the rows alone, so nothing else in an event can change a dataset."""

    def __init__(
        self, rows: Reader, dialect: Dialect, is_changes: bool, source: SchemaSource | None = None
    ) -> None:
        self._rows, self._dialect, self._is_changes = rows, dialect, is_changes
        self.features = FeatureSet([*rows.features, OP]) if is_changes else rows.features
        self.text = dialect.text(rows)
        self.source = source or RowSchema.of(rows.source)

    def extended(self, writer: SchemaSource) -> Self:
        try:
            rows = self._rows.extended(
                writer if isinstance(writer, GrownSchema) else self._dialect.plain(writer)
            )
        except Fault:  # Its messages hold no row.
            return self
        return self if rows is self._rows else type(self)(rows, self._dialect, self._is_changes)

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> Self:
        rows = self._rows.with_nulls(existing, wanted)
        return self if rows is self._rows else type(self)(rows, self._dialect, self._is_changes)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        return self._rows.defaults(existing)

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> BodyDecoder[Any]:
        rows = self._dialect.decoder(self._rows, layout, limits, inferred)
        return ChangeDecoder(self._dialect, rows, limits) if self._is_changes else rows


class EnvelopeFormat:
    def __init__(self, config: TopicConfig, rows: Format) -> None:
        """`rows` reads what is inside the envelope."""
        self._config, self._rows, self._is_changes = config, rows, config.envelope == "debezium"
        module = import_module(f"headrace.decode.envelope.{config.format}")
        self._dialect: Dialect = getattr(module, f"{config.format.title()}Dialect")(config, rows)

    def configured(self) -> EnvelopeReader | None:
        if (source := self._dialect.configured()) is None:
            return None
        try:
            plain = self._dialect.plain(source)
        except (OtherType, Fault):
            self._check_rows_are_enough()
            plain = self._dialect.plain(source := RowSchema.of(source))
        return EnvelopeReader(self._rows.infer(plain, None), self._dialect, self._is_changes, source)

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> EnvelopeReader:
        if writer is None:
            fault = why_no_schema(body or b"")
            raise Fault(fault.reason, fault.detail)  # A shared one would gather tracebacks.
        return EnvelopeReader(
            self._rows.infer(self._dialect.plain(writer), body), self._dialect, self._is_changes
        )

    def infer_from_sample(self, bodies: Sequence[bytes]) -> EnvelopeReader | None:
        """From JSON that carries no schema."""
        texts = list(filter(None, map(row_text, bodies))) if self._is_changes else bodies
        rows = cast(SamplingFormat, self._rows).infer_from_sample(texts)
        return None if rows is None else EnvelopeReader(rows, self._dialect, self._is_changes)

    def reader(self, text: str) -> EnvelopeReader:
        return EnvelopeReader(self._rows.reader(text), self._dialect, self._is_changes)

    def _check_rows_are_enough(self) -> None:
        if self._config.format != "json" and self._config.framing in ("none", "length-prefixed"):
            raise SchemaError(
                f"under framing {self._config.framing}, `schema` must describe the whole change event, with "
                "`before`, `after` and `op`; if the messages are rows, set `envelope: connect`"
            )
