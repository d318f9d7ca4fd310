"""Finds the steps between a dataset and Keras's `fit` that drop, add or reorder batches.

Keras does not show a callback what it trains on, and tf.data has no public way to list a dataset's steps. So
this reads the call stack and private attributes. Where those change, it finds nothing, and a test fails.
"""

import traceback
from typing import Any

import tensorflow as tf

_METHOD_BY_CLASS = {
    "CacheDataset": "cache",
    "_BatchDataset": "batch",
    "_ConcatenateDataset": "concatenate",
    "_DirectedInterleaveDataset": "sample_from_datasets or choose_from_datasets",
    "_FilterDataset": "filter",
    "_FlatMapDataset": "flat_map",
    "_GroupByWindowDataset": "group_by_window",
    "_IgnoreErrorsDataset": "ignore_errors",
    "_InterleaveDataset": "interleave",
    "_PaddedBatchDataset": "padded_batch",
    "_ParallelBatchDataset": "batch",
    "_ParallelInterleaveDataset": "interleave",
    "_RebatchDataset": "rebatch",
    "_ShardDataset": "shard",
    "_ShuffleDataset": "shuffle",
    "_SkipDataset": "skip",
    "_SnapshotDataset": "snapshot",
    "_UnbatchDataset": "unbatch",
    "_WindowDataset": "window",
}
_TAKES = ("_TakeDataset", "_TakeWhileDataset")


def untracked_steps(model: Any, source: Any) -> list[str]:
    """Their methods' names, in order. Call it from a callback of the model's `fit`."""
    steps = _steps_between(source, _fit_input(model)) or []
    classes, found = [type(step).__name__ for step in steps], []
    for index, (step, name) in enumerate(zip(steps, classes, strict=True)):
        if name in _METHOD_BY_CLASS:
            found.append(_METHOD_BY_CLASS[name])
        elif getattr(step, "_deterministic", None) == "false":
            found.append("map(deterministic=False)")
        elif name in _TAKES and "_RepeatDataset" in classes[index:]:
            found.append("take before repeat")
    return found


def _fit_input(model: Any) -> Any:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            given = frame.f_locals.get("x")
            return getattr(given, "_original_dataset", given)  # As a distributed dataset has.
    return None


def _steps_between(source: Any, dataset: Any) -> list[Any] | None:
    """None if `dataset` is not made from `source`."""
    if dataset is source:
        return []
    for each in getattr(dataset, "_inputs", list)() if isinstance(dataset, tf.data.Dataset) else ():
        if (steps := _steps_between(source, each)) is not None:
            return [*steps, dataset]
    return None
