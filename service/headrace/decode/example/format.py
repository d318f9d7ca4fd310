"""The Format, Reader and BodyDecoder for `tf.train.Example` and `SequenceExample`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from headrace.config import Limits, TopicConfig
from headrace.decode.driver import BatchArrays, KernelDriver, too_large, wire_fault
from headrace.decode.example import kernel
from headrace.decode.example.keys import (
    LIST,
    ONE,
    OPTIONAL,
    Key,
    keys_from_text,
    keys_in_entries,
    keys_in_example,
    keys_in_yaml,
    keys_to_text,
    merged,
    with_added,
)
from headrace.decode.format import (
    MAX_DROPPED_KEYS,
    MAX_KEY_CHARS,
    Bodies,
    DroppedKeys,
    Rows,
    SchemaSource,
    UnknownFields,
    null_default,
    read_schema_text,
)
from headrace.errors import Fault, IncompatibleSchema, Reason, SchemaError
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
_DECLARE = "For a new dataset, a `schema` file can declare it as"
_FAULTS = {
    kernel.WRONG_LIST: (Reason.WRONG_TYPE, "{name} holds a list of another type than {dtype}"),
    kernel.NO_VALUE: (
        Reason.WRONG_SHAPE,
        f"{{name}} has no value. `evolve: true` makes it nullable. {_DECLARE} `{{dtype}} or null`",
    ),
    kernel.SEVERAL_VALUES: (Reason.WRONG_SHAPE, f"{{name}} has several values. {_DECLARE} `{{dtype}}[*]`"),
}


class _NewKeys(Fault):
    """Stands for the bodies that have the same new keys, until one of them has been parsed."""

    def __init__(self) -> None:
        super().__init__(Reason.INCOMPATIBLE_SCHEMA, "it has new keys")


class ExampleDecoder:
    def __init__(self, keys: list[Key], layout: Layout, limits: Limits, evolves: bool) -> None:
        """If it `evolves`, a message that the keys do not cover gets the fault UnknownFields."""
        self._keys, self._limits, self._evolves = keys, limits, evolves
        self._names = b"".join(key.name.encode() for key in keys)
        self._key_table = _key_table(keys, layout)
        slots = self._key_table[: len(keys), kernel.SLOT]
        self._selected = [key for key, slot in zip(keys, slots, strict=True) if slot != NO_SLOT]
        self._has_steps = any(key.is_steps for key in self._selected)
        self._keeps_originals = not self._has_steps and _changes_nothing(keys, layout)
        self._driver = KernelDriver(layout)

    def compile(self, writer: SchemaSource | None) -> DroppedKeys:
        """A writer is a configured schema that the reader has been extended with."""
        written = {key.identity: key for key in keys_from_text(writer.text)} if writer else {}
        for read in self._selected:
            key = written.get(read.identity, read)
            if key.dtype != read.dtype or key.count == LIST != read.count:
                raise IncompatibleSchema(
                    f"{key.name} is declared as {key.dtype}{key.count} and read as {read.dtype}{read.count}. "
                    f"Exclude `{read.name}{read.suffix}` with `features.exclude`"
                )
        return DroppedKeys()

    def decode(self, bodies: Bodies, plans: Sequence[DroppedKeys]) -> Rows:
        heap, keys, declared = bodies.data + self._names, self._key_table.copy(), len(self._keys)
        keys[:, kernel.NAME_START] += len(bodies.data)
        table, counters = new_table(1 << (2 * len(keys)).bit_length()), np.zeros(kernel.COUNTERS, np.int64)
        counters[kernel.KEYS_KNOWN], counters[kernel.EVOLVES] = declared, self._evolves
        counters[kernel.READS_FEATURE_LISTS] = self._evolves or self._has_steps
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
            if not (self._evolves and size):  # Any key with a name is then about to become a feature.
                plans[0].add(heap[start : start + min(size, MAX_KEY_CHARS)].decode(errors="replace"))
        if self._evolves:
            self._describe_new_keys(bodies, rows.faults)
        return rows

    def _describe_new_keys(self, bodies: Bodies, faults: dict[int, Fault]) -> None:
        described: dict[Fault, Fault] = {}
        for index, fault in faults.items():
            if not isinstance(fault, _NewKeys):
                continue
            try:
                if fault not in described:
                    body = bodies.data[bodies.starts[index] : bodies.ends[index]]
                    described[fault] = UnknownFields(self._writer_of(body))
                faults[index] = described[fault]
            except Fault as damage:  # It is this body's own, so the next is parsed in its turn.
                faults[index] = damage.with_traceback(None)

    def _writer_of(self, body: bytes) -> SchemaSource:
        """The body's keys. A scalar with an empty list is missing, and has not become a list."""
        scalars = {key.identity for key in self._keys if key.count in (ONE, OPTIONAL)}
        keys = [key for key in keys_in_entries(body) if key.count == ONE or key.identity not in scalars]
        return SchemaSource(keys_to_text(keys))

    def _explain(self, status: int, _plan: int, key_index: int) -> Fault:
        if status == kernel.NEW_KEYS:
            return _NewKeys()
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
        row[kernel.MAP] = kernel.FEATURE_LISTS if key.is_steps else kernel.CONTEXT
        row[kernel.LIST_NUMBER] = _LIST_NUMBERS[key.dtype]
        row[kernel.SLOT], row[kernel.MASK_SLOT] = value, mask[0] if mask else NO_SLOT
        name_start += row[kernel.NAME_BYTES]
    return table


def _changes_nothing(keys: list[Key], layout: Layout) -> bool:
    """Whether each selected feature is stored under its own key and type, with none added."""
    plain = (feature for key in keys if not key.suffix for feature in key.features())
    as_written = {(each.source, each.name, each.dtype, None) for each in plain}
    return all((each.source, each.name, each.dtype, each.fill) in as_written for each in layout.features)


class ExampleReader:
    def __init__(self, keys: list[Key], evolves: bool = False) -> None:
        """`evolves` is the topic's setting."""
        self.keys, self._evolves = keys, evolves
        self.features = collect_features(feature for key in keys for feature in key.features())

    @cached_property
    def text(self) -> str:
        return keys_to_text(self.keys)

    @property
    def source(self) -> SchemaSource:
        return SchemaSource(self.text)

    def extended(self, writer: SchemaSource) -> "ExampleReader":
        keys = merged(self.keys, keys_from_text(writer.text))
        return self if keys == self.keys else ExampleReader(keys, self._evolves)

    def with_nulls(self, existing: Collection[str], wanted: Collection[str]) -> "ExampleReader":
        keys = merged(self.keys, [key for key in self.keys if key.name + key.suffix not in wanted])
        return self if keys == self.keys else ExampleReader(keys, self._evolves)

    def defaults(self, existing: Collection[str]) -> dict[str, Any]:
        """A key that may be missing is null or empty in older rows, unless they have it."""
        return {
            feature.name: null_default(feature)
            for key in self.keys
            for feature in key.features()
            if key.count != ONE and key.name + key.suffix not in existing and feature.name not in existing
        }

    def decoder(self, layout: Layout, limits: Limits, inferred: bool) -> ExampleDecoder:
        return ExampleDecoder(self.keys, layout, limits, self._evolves and inferred)


class ExampleFormat:
    def __init__(self, config: TopicConfig) -> None:
        self._config = config

    def configured(self) -> ExampleReader | None:
        keys = []
        for path in self._config.schema_paths:
            try:
                keys += keys_in_yaml(read_schema_text(path))
            except SchemaError as error:
                raise SchemaError(f"{path}: {error}") from None
        context, steps = ([key for key in keys if key.is_steps == each] for each in (False, True))
        return self._reader(with_added(context, steps)) if keys else None

    def infer(self, writer: SchemaSource | None, body: bytes | None) -> ExampleReader:
        context = keys_in_example(body or b"")
        # Feature lists that nobody has asked for must not get a message refused, by damage or by a limit.
        steps = []
        with suppress(Fault):
            steps = [key for key in keys_in_entries(body or b"") if key.is_steps]
        if not context and not any(map(self._is_asked_for, steps)):
            remedy = ". It has only feature lists, which `evolve: true` or `features.include` would store"
            raise Fault(
                Reason.MALFORMED, "it is not a tf.train.Example with any features" + remedy * bool(steps)
            )
        try:
            return self._reader(with_added(context, steps))
        except SchemaError:
            if not context:
                raise
            return self._reader(context)

    def reader(self, text: str) -> ExampleReader:
        return self._reader(keys_from_text(text))

    def _reader(self, keys: list[Key]) -> ExampleReader:
        return ExampleReader(keys, self._config.evolve)

    def _is_asked_for(self, key: Key) -> bool:
        patterns = self._config.features.include
        return self._config.evolve or any(
            key.name == each or fnmatchcase(key.name, each) for each in patterns
        )
