"""The Format, Reader and BodyDecoder for `tf.train.Example`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import BatchArrays, KernelDriver, too_large, wire_fault
from headrace.decode.example import kernel
from headrace.decode.example.keys import ONE, Key, keys_from_text, keys_in_example, keys_in_yaml, keys_to_text
from headrace.decode.format import (
    MAX_DROPPED_KEYS,
    MAX_KEY_CHARS,
    Bodies,
    DroppedKeys,
    Rows,
    SchemaSource,
    null_default,
    read_schema_text,
)
from headrace.errors import Fault, Reason, SchemaError
from headrace.features.batch import Layout
from headrace.features.feature import DType
from headrace.features.naming import MAX_NESTING, collect_features
from headrace.kernels.columns import NO_SLOT
from headrace.kernels.hash_table import new_table
from headrace.kernels.jit import Ints, as_bytes

_LIST_NUMBERS = {
    DType.BYTES: kernel.BYTES_LIST,
    DType.FLOAT32: kernel.FLOAT_LIST,
    DType.INT64: kernel.INT64_LIST,
}
_DECLARE = "A `schema` file can declare it as"
_FAULTS = {
    kernel.WRONG_LIST: (Reason.WRONG_TYPE, "{name} holds a list of another type than {dtype}"),
    kernel.NO_VALUE: (Reason.WRONG_SHAPE, f"{{name}} has no value. {_DECLARE} `{{dtype}} or null`"),
    kernel.SEVERAL_VALUES: (Reason.WRONG_SHAPE, f"{{name}} has several values. {_DECLARE} `{{dtype}}[*]`"),
}


class ExampleDecoder:
    def __init__(self, keys: list[Key], layout: Layout, limits: Limits) -> None:
        self._keys, self._limits = keys, limits
        self._names = b"".join(key.name.encode() for key in keys)
        self._key_table = _key_table(keys, layout)
        self._keeps_originals = _changes_nothing(keys, layout)
        self._driver = KernelDriver(layout)

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        return DroppedKeys()

    def decode(self, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        heap, keys, declared = bodies.data + self._names, self._key_table.copy(), len(self._keys)
        keys[:, kernel.NAME_START] += len(bodies.data)
        table, counters = new_table(1 << (2 * len(keys)).bit_length()), np.zeros(kernel.COUNTERS, np.int64)
        counters[kernel.KEYS_KNOWN] = declared
        kernel.index_keys(as_bytes(heap), keys, declared, table)
        inputs = (as_bytes(heap), bodies.starts, bodies.ends, bodies.plans)
        scratch = (keys, table, np.empty(MAX_NESTING, np.int64), counters)
        originals, limit_bytes = np.empty((len(bodies), 2), np.int64), int(self._limits.decoded_size)

        def step(batch: BatchArrays, body: int, failures: Ints) -> tuple[int, int, int, int]:
            return kernel.decode_bodies(
                inputs, batch, scratch, originals, declared, body, failures, limit_bytes
            )

        rows = self._driver.run(bodies, heap, step, self._explain)
        if self._keeps_originals:
            rows.batch.originals = originals[: len(rows.batch)]
        for start, size in keys[declared : counters[kernel.KEYS_KNOWN], : kernel.NAME_BYTES + 1].tolist():
            plans[0].add(heap[start : start + min(size, MAX_KEY_CHARS)].decode(errors="replace"))
        return rows

    def _explain(self, status: int, _plan: int, key_index: int) -> Fault:
        if status == kernel.TOO_LARGE:
            return too_large(self._limits)
        if key_index == kernel.NO_KEY:
            return wire_fault(status, "the Example")
        key = self._keys[key_index]
        if status not in _FAULTS:
            return wire_fault(status, key.name)
        reason, detail = _FAULTS[status]
        return Fault(reason, detail.format(name=key.name, dtype=key.dtype))


def _key_table(keys: list[Key], layout: Layout) -> Ints:
    table = np.full((len(keys) + MAX_DROPPED_KEYS, kernel.KEY_COLUMNS), NO_SLOT, np.int64)
    name_start = 0
    for row, key in zip(table, keys, strict=False):
        *mask, value = (layout.slot_by_source.get(each.source, NO_SLOT) for each in key.features())
        row[kernel.NAME_START], row[kernel.NAME_BYTES] = name_start, len(key.name.encode())
        row[kernel.LIST_NUMBER] = _LIST_NUMBERS[key.dtype]
        row[kernel.SLOT], row[kernel.MASK_SLOT] = value, mask[0] if mask else NO_SLOT
        name_start += row[kernel.NAME_BYTES]
    return table


def _changes_nothing(keys: list[Key], layout: Layout) -> bool:
    """Whether each selected feature is stored under its own key and type, with none added."""
    as_written = {(each.source, each.name, each.dtype, None) for key in keys for each in key.features()}
    return all((each.source, each.name, each.dtype, each.fill) in as_written for each in layout.features)


class ExampleReader:
    def __init__(self, keys: list[Key]) -> None:
        self.keys = keys
        self.features = collect_features(feature for key in keys for feature in key.features())
        self.text = keys_to_text(keys)
        self.source = SchemaSource(self.text)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """A key that may be missing is null or empty in older rows."""
        return {
            feature.name: null_default(feature)
            for key in self.keys
            for feature in key.features()
            if key.count != ONE and feature.name not in existing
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
                keys += keys_in_yaml(read_schema_text(path))
            except SchemaError as error:
                raise SchemaError(f"{path}: {error}") from None
        return ExampleReader(keys) if keys else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> ExampleReader:
        return ExampleReader(keys_in_example(body or b""))

    def reader(self, text: str) -> ExampleReader:
        return ExampleReader(keys_from_text(text))
