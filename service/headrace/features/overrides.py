"""Turns decoded features into overridden ones: `keys`, `shape`, `fit`, `dtype` and `fill`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from headrace.errors import Fault, Reason
from headrace.features.batch import Batch, Decoded, Layout
from headrace.features.feature import WHOLE_NUMBERS, DType, Feature, FeatureSet, MapKey
from headrace.features.gather import gather
from headrace.features.items import Items
from headrace.features.map_keys import with_keys_of
from headrace.features.select import ADDED_PREFIX, without_masks
from headrace.features.time_text import INVALID, read_millis
from headrace.kernels.columns import PARENT, ROWS
from headrace.kernels.jit import Ints
from headrace.text import counted, printable


class _Array(NamedTuple):
    """A step into an array."""

    source: str
    """In the decoded batch."""
    level: int
    """In the result."""


_Path = tuple[_Array | MapKey, ...]
"""From the rows to a feature's values."""


class _Read(NamedTuple):
    feature: Feature
    origin: Feature
    """The schema's feature that it is read from."""
    path: _Path

    @property
    def is_key_mask(self) -> bool:
        return self.feature.is_mask and not self.origin.is_mask

    @property
    def is_time_text(self) -> bool:
        return self.origin.dtype == DType.BYTES and self.feature.dtype == DType.INT64


class Overrides:
    """Decode the `inputs`, and `apply` gives the features, which themselves show all overrides but `fit`."""

    def __init__(self, available: FeatureSet, features: FeatureSet, fits: Mapping[str, str]) -> None:
        """`available` has the schema's features. `fits` is by the source of the array."""
        self.layout, self._fits = Layout(features), fits
        with_keys = with_keys_of(available, features)
        self._reads = [self._read(each, available, with_keys) for each in features]
        paths = dict.fromkeys(each.path for each in self._reads)
        self._paths = list(dict.fromkeys(path[: end + 1] for path in paths for end in range(len(path))))
        self._keeps_cells = not any(
            each.is_time_text or any(isinstance(step, MapKey) for step in each.path) for each in self._reads
        )
        self._has_fills = any(each.fill is not None for each in features)
        self.are_needed = (
            not self._keeps_cells or self._has_fills or any(each.size for each in features.levels)
        )
        """If not, a decoder can give the features by itself."""
        self.inputs = _inputs(available, self._reads) if self.are_needed else features
        self._keeps_originals = not self._has_fills and all(each.name == each.source for each in features)

    def apply(self, batch: Batch) -> tuple[Batch, dict[int, Fault]]:
        """Return the features, and the faults by row. Drop those rows, which may not have their shapes.

        The batch has the `inputs`, in any order, and its numbers may be of other types. It is used up.
        """
        items, wrong_lengths = self._find_items(batch)
        is_as_decoded = batch.features is self.inputs and all(each.are_all for each in items.values())
        result = self._renamed(batch) if is_as_decoded and self._keeps_cells else self._copied(batch, items)
        faults: dict[int, Fault] = {}
        for level, (parents, lengths) in wrong_lengths.items():
            faults = _shape_faults(result, level, parents, lengths) | faults
        for read in self._reads:
            feature, own = read.feature, items[read.path]
            if read.is_time_text:
                faults = _read_times(result, feature, own.take(batch.cells(read.origin.name)), own) | faults
            if feature.fill is not None:
                result.fill_nulls(feature, None if own.are_all else ~own.is_there)
        return result, faults

    def _read(self, feature: Feature, available: FeatureSet, with_keys: FeatureSet) -> _Read:
        source = feature.source if feature.source in with_keys else feature.source.removeprefix(ADDED_PREFIX)
        if source not in with_keys:
            return _Read(feature, _metadata_origin(feature, self.layout.features), ())
        lookup = with_keys[source].lookup
        origin = available[lookup.origin if lookup else source]
        keys = {available[each.feature].levels[-1]: each for each in (lookup.keys if lookup else ())}
        levels = iter(self.layout.levels_of(feature))
        return _Read(
            feature,
            origin,
            tuple(keys.get(each) or _Array(each.source, next(levels)) for each in origin.levels),
        )

    def _find_items(self, batch: Batch) -> tuple[dict[_Path, Items], dict[int, tuple[Ints, Ints]]]:
        """Also return, by level, the items that hold an array of the wrong length, and those lengths."""
        items: dict[_Path, Items] = {(): Items.all(len(batch))}
        wrong_lengths = {}
        for path in self._paths:
            parents, step = items[path[:-1]], path[-1]
            if isinstance(step, MapKey):
                items[path] = parents.entries(batch, step.feature, step.key)
            else:
                items[path], wrong, lengths = self._shaped(batch, parents, step)
                if len(wrong):
                    wrong_lengths[step.level] = wrong, lengths[wrong]
        return items, wrong_lengths

    def _shaped(self, batch: Batch, parents: Items, step: _Array) -> tuple[Items, Ints, Ints]:
        """Return (the items, the parents whose array has the wrong length, each parent's length)."""
        array, level = self.layout.features.levels[step.level - 1], batch.layout.level_by_source[step.source]
        firsts, lengths = parents.arrays(batch.row_splits(level))
        wrong = np.empty(0, np.int64)
        if array.size is None:
            return Items(firsts, lengths, lengths, parents.are_all), wrong, lengths
        sizes, differs = np.full_like(lengths, array.size), lengths != array.size
        if fit := self._fits.get(array.source):
            taken = np.minimum(lengths, array.size)
            return Items(firsts + (lengths - taken) * (fit == "last"), taken, sizes), wrong, lengths
        if differs.any():
            mask = batch.features.levels[level - 1].mask
            wrong = np.flatnonzero(differs & (parents.take(batch.cells(mask)) if mask else parents.is_there))
            sizes[wrong] = 0  # So that a shape that is far too large costs no memory.
        return Items(firsts, lengths * ~differs, sizes, parents.are_all and not differs.any()), wrong, lengths

    def _renamed(self, batch: Batch) -> Batch:
        return replace(
            batch, layout=self.layout, originals=batch.originals if self._keeps_originals else None
        )

    def _copied(self, batch: Batch, items: Mapping[_Path, Items]) -> Batch:
        arrays = {path[-1].level: items[path] for path in self._paths if isinstance(path[-1], _Array)}
        counts = [len(batch), *(arrays[level].count for level in sorted(arrays))]
        result = Batch.blank(self.layout, np.array(counts, np.int64))
        result.heap = batch.heap
        for level, own in arrays.items():
            result.row_splits(level)[:] = own.splits
        for read in self._reads:
            own, cells, target = (
                items[read.path],
                batch.cells(read.origin.name),
                result.cells(read.feature.name),
            )
            if read.is_key_mask:
                target[:] = own.is_there
            elif read.is_time_text:
                continue
            elif cells.dtype == target.dtype:
                own.copy(cells, target)
            else:
                is_unsigned = read.origin.unsigned and cells.dtype == np.int64
                with np.errstate(over="ignore"):  # A double beyond float32 becomes infinite, as in kernels.
                    target[:] = own.take(cells.view(np.uint64) if is_unsigned else cells)
        return result


def without_bad_rows(decoded: Decoded, bad_rows: Mapping[int, Fault]) -> Decoded:
    """A message with a bad row is bad as a whole, so all of its rows go."""
    if not bad_rows:
        return decoded
    faults = dict(sorted((message_faults(decoded, bad_rows) | decoded.faults).items()))
    kept = np.flatnonzero(~np.isin(decoded.row_messages, list(faults)))
    batch = gather([(decoded.batch, kept)])
    return replace(decoded, batch=batch, row_messages=decoded.row_messages[kept], faults=faults)


def message_faults(decoded: Decoded, bad_rows: Mapping[int, Fault]) -> dict[int, Fault]:
    """Each message gets the fault of its first bad row."""
    return {int(decoded.row_messages[row]): bad_rows[row] for row in sorted(bad_rows, reverse=True)}


def _metadata_origin(feature: Feature, features: FeatureSet) -> Feature:
    """Of a feature that is not the schema's. Only a key or a header is nullable, and those are bytes."""
    mask, dtype = (
        feature.mask and features[feature.mask].source,
        DType.BYTES if feature.mask else feature.dtype,
    )
    return replace(feature, name=feature.source, mask=mask, dtype=dtype, fill=None)


def _inputs(available: FeatureSet, reads: Sequence[_Read]) -> FeatureSet:
    """In the order of the features, so that a batch which needs no change can stand for them as it is."""
    origins: dict[str, Feature] = {}
    readers: dict[str, list[Feature]] = defaultdict(list)
    for read in reads:
        origins |= {step.feature: available[step.feature] for step in read.path if isinstance(step, MapKey)}
        origins[read.origin.name] = read.origin
        readers[read.origin.name] += [] if read.is_key_mask else [read.feature]
    # A dataset may lack an `opt_in` mask.
    unused = [each for each in available if each.is_mask and each.name not in origins]
    typed = (_typed_for(origin, readers[name]) for name, origin in origins.items())
    return without_masks(FeatureSet([*typed, *unused]), {each.name for each in unused})


def _typed_for(origin: Feature, features: Sequence[Feature]) -> Feature:
    """Their own type, unless they are keys of one map and differ. The decoder then converts as it reads."""
    if origin.is_mask or origin.dtype == DType.BYTES:
        return origin
    dtypes = {each.dtype for each in features}
    widest = DType.INT64 if origin.dtype in WHOLE_NUMBERS else DType.FLOAT64
    unit = next((each.time_unit for each in features), None)
    typed = replace(origin, dtype=dtypes.pop() if len(dtypes) == 1 else widest)
    return typed.with_logical_type(unit or origin.logical_type)


def _shape_faults(batch: Batch, level: int, parents: Ints, lengths: Ints) -> dict[int, Fault]:
    array = batch.features.levels[level - 1]

    @cache
    def fault(length: int) -> Fault:
        detail = f"{array.name} has {counted(length, 'item')}, and its shape says {array.size:,}"
        return Fault(Reason.WRONG_SHAPE, f"{detail}; to pad or cut it, add `fit: first` or `fit: last`")

    rows = _rows_holding(batch, int(batch.levels[level, PARENT]), parents)
    return dict(zip(rows[::-1].tolist(), map(fault, lengths[::-1].tolist()), strict=True))


def _read_times(batch: Batch, feature: Feature, spans: Ints, items: Items) -> dict[int, Fault]:
    """Write the feature's values, and return the rows that have a text which is no time."""
    written = np.flatnonzero(items.is_there & ~batch.nulls(feature))
    millis = read_millis(batch.heap, spans[written])
    batch.cells(feature.name)[written] = np.where(millis == INVALID, 0, millis)
    level = [ROWS, *batch.layout.levels_of(feature)][-1]
    fault = Fault(Reason.WRONG_TYPE, f"{printable(feature.name)} is not a time in RFC 3339")
    return dict.fromkeys(_rows_holding(batch, level, written[millis == INVALID]).tolist(), fault)


def _rows_holding(batch: Batch, level: int, items: Ints) -> Ints:
    while level != ROWS:
        items = np.searchsorted(batch.row_splits(level), items, side="right") - 1
        level = batch.levels[level, PARENT]
    return items
