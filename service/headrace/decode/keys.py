"""Decodes the keys of messages as if they were values, and sets their features beside the values'."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from headrace.decode.batch import BatchDecoder
from headrace.decode.format import Reader, UnknownFields, null_default
from headrace.decode.writers import SchemaOrigin
from headrace.errors import Fault, Reason
from headrace.features.batch import Decoded, Layout
from headrace.features.feature import Feature, FeatureSet
from headrace.features.gather import gather, join_columns, null_rows, reorder
from headrace.features.select import KEY_MASK, KEY_PREFIX, key_features
from headrace.messages import Messages

_REMEDIES = re.compile(r"(; |\. [A-Z`]).*", re.DOTALL)
_EXCLUSION = re.compile(r"add `([^`]+)` to features\.exclude")


def key_defaults(reader: Reader, existing: Collection[str]) -> dict[str, Any]:
    """As `Reader.defaults`. Older rows that have no key features read as having no key."""
    if KEY_MASK.source not in existing:
        return {each.source: null_default(each) for each in key_features(reader.features)}
    had = [source.removeprefix(KEY_PREFIX) for source in existing if source.startswith(KEY_PREFIX)]
    return {KEY_PREFIX + source: default for source, default in reader.defaults(had).items()}


def keys_as_values(messages: Messages) -> Messages:
    """A message with no key, and a tombstone, each give a tombstone."""
    keys = np.where(messages.is_tombstone, None, messages.keys)  # type: ignore[call-overload]
    own = Messages.of(keys.tolist())
    return replace(messages, data=own.data, starts=own.starts, ends=own.ends, is_tombstone=own.is_tombstone)


def key_fault(fault: Fault) -> Fault:
    if isinstance(fault, UnknownFields):
        return UnknownFields(fault.writer, "key")
    detail = fault.detail
    if fault.reason == Reason.INCOMPATIBLE_SCHEMA:  # Its remedies name the settings and features of values.
        remedies = ["set `evolve: true`"] if "`evolve: true`" in detail else []
        remedies += [f"add `{KEY_PREFIX}{glob}` to features.exclude" for glob in _EXCLUSION.findall(detail)]
        detail = f"{_REMEDIES.sub('', detail)}; {', or '.join([*remedies, 'take `key` out of the settings'])}"
    return Fault(fault.reason, f"in its key: {detail}")


class KeyedDecoder:
    """As a BatchDecoder, for messages whose keys have a schema. A message with a bad key is bad."""

    def __init__(
        self,
        origin: SchemaOrigin,
        reader: Reader,
        features: FeatureSet,
        lenient: bool,
        value_decoder: Callable[[FeatureSet], BatchDecoder],
    ) -> None:
        self.layout = Layout(features)
        own = features.subset(each.name for each in features if _is_in_key(each))
        self._keys = BatchDecoder(origin, reader, FeatureSet(map(_as_in_schema, own)), lenient)
        self._values = value_decoder(FeatureSet(each for each in features if not _is_in_key(each)))
        self.writers = self._values.writers
        self._no_key = null_rows(self._keys.layout, 1)

    def decode(self, messages: Messages) -> Decoded:
        keys, as_key_fault = self._keys.decode(keys_as_values(messages)), cache(key_fault)
        decoded = self._values.decode(messages[: len(keys.messages)])
        if faults := {
            i: as_key_fault(fault) for i, fault in keys.faults.items() if i < len(decoded.messages)
        }:
            decoded = _with_faults(decoded, faults)
        key_rows = np.full(len(keys.messages), len(keys.batch))  # The row after the last is for no key.
        key_rows[keys.row_messages] = np.arange(len(keys.batch))
        all_keys = gather([(keys.batch, np.arange(len(keys.batch))), (self._no_key, np.arange(1))])
        parts = [decoded.batch, reorder(all_keys, key_rows[decoded.row_messages])]
        return replace(decoded, batch=join_columns(self.layout, parts))


def _with_faults(decoded: Decoded, faults: dict[int, Fault]) -> Decoded:
    """A value's own fault comes first, since a message of another type may well have another key."""
    kept = np.flatnonzero(~np.isin(decoded.row_messages, list(faults)))
    merged = dict(sorted((faults | decoded.faults).items()))
    return replace(
        decoded, batch=reorder(decoded.batch, kept), row_messages=decoded.row_messages[kept], faults=merged
    )


def _is_in_key(feature: Feature) -> bool:
    return feature.source.startswith(KEY_PREFIX)


def _as_in_schema(feature: Feature) -> Feature:
    levels = tuple(replace(level, source=level.source.removeprefix(KEY_PREFIX)) for level in feature.levels)
    return replace(feature, source=feature.source.removeprefix(KEY_PREFIX), levels=levels)
