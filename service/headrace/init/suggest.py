"""Settings that a sample suggests, and that only the user can decide on."""

import re

import numpy as np

from headrace.decode.advice import visible_error
from headrace.features.batch import Batch, Decoded
from headrace.features.feature import DType, Feature
from headrace.features.splits import BY_KEY, BY_OFFSET
from headrace.features.time_text import INVALID, read_millis
from headrace.init.entry import Note, Settings
from headrace.init.trial import Trial, Trials

_LEAST_ARRAYS = 10
"""Fewer may have one length by chance."""
_LEAST_ENTITIES = 10
"""Fewer could not be divided in the suggested fractions."""
_FRACTIONS = {"train": 0.9, "eval": 0.1}
_IDENTIFIER = re.compile(r"(^|[._-])(?i:(uu)?id)$|[a-z](Id|ID)$")


def suggestions(trials: Trials, trial: Trial) -> list[Note]:
    assert trial.decoded is not None
    return [*_overrides(trials, trial, trial.decoded.batch), _splits(trial.decoded)]


def _overrides(trials: Trials, trial: Trial, batch: Batch) -> list[Note]:
    """One note for all, since a topic can have the key `features` only once."""
    overrides: dict[str, Settings] = {}
    reasons = []
    if lengths := _fixed_lengths(batch):
        overrides = {source: {"shape": [length]} for source, length in lengths.items()}
        reasons.append("A `shape` makes a dense tensor of an array that had one length in all the sample.")
    if damaged := _damaged_doubles(trials, trial, batch):
        overrides |= {source: overrides.get(source, {}) | {"dtype": "float64"} for source in damaged}
        reasons.append("`float64` keeps doubles that float32 would visibly round.")
    if times := _times_in_text(batch):
        overrides |= {source: {"dtype": "timestamp"} for source in times}
        reasons.append("`timestamp` makes milliseconds of text that was a time in all the sample.")
    return [Note(" ".join(reasons), {"features": {"overrides": overrides}})] if overrides else []


def _fixed_lengths(batch: Batch) -> dict[str, int]:
    """Of plain arrays of numbers, by source."""
    found = {}
    for feature in batch.features:
        if [level.source for level in feature.levels] != [feature.source] or feature.dtype == DType.BYTES:
            continue
        lengths = np.diff(batch[feature.name].row_splits[0])
        lengths = lengths[batch.cells(feature.row_mask)] if feature.row_mask else lengths
        if len(lengths) >= _LEAST_ARRAYS and lengths.min() == lengths.max() > 1:
            found[feature.source] = int(lengths[0])
    return found


def _times_in_text(batch: Batch) -> list[str]:
    texts = {
        feature.source: batch.cells(feature.name)[~batch.nulls(feature)]
        for feature in batch.features
        if feature.dtype == DType.BYTES
    }
    return [
        source
        for source, spans in texts.items()
        if len(spans) and (read_millis(batch.heap, spans) != INVALID).all()
    ]


def _damaged_doubles(trials: Trials, trial: Trial, batch: Batch) -> list[str]:
    narrowed = [feature for feature in batch.features if feature.dtype == DType.FLOAT32]
    wide = narrowed and trials.run(trial.settings | {"features": {"doubles": "float64"}}, trial.files).decoded
    if not wide:
        return []
    return [
        each.source
        for each in narrowed
        if visible_error(wide.batch.cells(each.name)[~wide.batch.nulls(each)])
    ]


def _splits(decoded: Decoded) -> Note:
    """An identifier that repeats is the one whose rows must not be in two splits."""
    batch = decoded.batch
    named = {each.name: _distinct(batch, each) for each in batch.features if _is_identifier(each)}
    keys = set(decoded.messages.keys[decoded.row_messages].tolist()) - {None}
    counts = {
        name: count for name, count in ({BY_KEY: len(keys)} | named).items() if count >= _LEAST_ENTITIES
    }
    by = min(counts, key=lambda name: counts[name] == len(batch), default=BY_OFFSET)
    effect = "Each message goes its own way" if by == BY_OFFSET else f"Rows with the same {by} stay together"
    text = f"To hold out rows for evaluation, set splits before the first run. {effect}."
    return Note(text, {"splits": {"by": by, "fractions": _FRACTIONS}})


def _is_identifier(feature: Feature) -> bool:
    can_serve = not feature.levels and feature.dtype in (DType.BYTES, DType.INT64)
    return can_serve and _IDENTIFIER.search(feature.name) is not None


def _distinct(batch: Batch, feature: Feature) -> int:
    return len(set(batch[feature.name].values[~batch.nulls(feature)].tolist()))
