"""Saves a model together with its position in a topic, and restores both."""

import logging
import os
import uuid
from pathlib import Path
from typing import Any

import keras

from headrace.errors import ConfigError, HeadraceError
from headrace.frameworks.tensorflow.fit_input import untracked_steps
from headrace.frameworks.tensorflow.kafka_dataset import resumable
from headrace.readers.options import positive
from headrace.readers.position import CHECKPOINT_FILE, Checkpoint, Cursors, Position
from headrace.readers.reader import Json, check_same_options
from headrace.shards.stores.local import fsync

_WEIGHTS_PREFIX, _WEIGHTS_SUFFIX = "resume-", ".weights.h5"

logger = logging.getLogger(__name__)


class ResumeCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that lets `fit` continue after the last batch that the saved weights were trained on.

    A checkpoint holds the weights, the optimizer's state, the epoch and the position in the topic. The
    callback restores the last one when training starts. It works out the position from the number of steps
    taken, so `fit` may get the dataset mapped or prefetched, but not shuffled, filtered or rebatched. It
    warns if it finds such a step. A repeated dataset needs `steps_per_epoch`. It refuses a checkpoint that
    was saved under another `encode` or `weight`.

    Args:
        dataset: The dataset exactly as `kafka_dataset` returned it, without `cache`.
        folder: Where to keep the checkpoint. Each worker needs its own.
        save_freq: The number of batches between saves. It also saves at the end of each epoch.

    Raises:
        HeadraceError: `dataset` is any other dataset, or `save_freq` is not a whole number above 0.
    """

    def __init__(self, dataset: Any, folder: str | os.PathLike[str], *, save_freq: int = 1000) -> None:
        super().__init__()
        if dataset not in resumable:
            raise ConfigError(
                "ResumeCallback needs the very dataset that kafka_dataset returned, before any map, and "
                "without cache=. To resume a cached dataset by epochs, use keras.callbacks.BackupAndRestore"
            )
        self._reader, self._folder = resumable[dataset], Path(folder)
        self._dataset, self._topic_range = dataset, self._reader.plan.topic_range
        self._options = self._reader.plan.selection.encode_and_weight()
        self._save_freq = positive(save_freq, "save_freq")

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the last checkpoint, if there is one, and start the dataset at its position."""
        if steps := untracked_steps(self.model, self._dataset):
            # Not an error, because such a step may be harmless, like a filter that drops nothing.
            logger.warning(
                "ResumeCallback: fit gets the dataset through %s, so the saved position will be wrong if any "
                "batch is dropped, added or reordered, and a restart will repeat or miss records. To leave "
                "records out, use `split` or give them a sample weight of 0 in a `map`",
                ", ".join(steps),
            )
        if saved := Checkpoint.load(self._folder):
            check_same_options(
                saved.options, self._options, f"ResumeCallback: the checkpoint in {self._folder}"
            )
        self._start_cursors = (
            self._topic_range.cursors_at(Position.from_json(saved.position))
            if saved
            else self._topic_range.starts
        )
        self._first_epoch = saved.epoch if saved else None
        passes = [self._start_cursors]
        if saved:
            self._restore_weights(self._folder / saved.weights)
            passes = self._resume_epoch(saved.epoch)
        self._progress = self._reader.track(passes)
        self._iterations, self._unsaved_batches = self._optimizer_iterations(), 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Note the number of the epoch."""
        self._epoch = epoch
        if self._first_epoch is None:
            self._first_epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Move the position past the batches just trained on, and save a checkpoint if one is due."""
        batches = self._progress.advance(self._steps_in_execution())
        if not batches:
            raise HeadraceError(
                "the model has taken more steps than the dataset has given batches. "
                "Train on the dataset that ResumeCallback was given, and do not rebatch or cache it"
            )
        if self._epochs_are_passes and self._pass_number > self._epoch:
            # A restart could not tell tf.data how many of its repeats are done.
            raise HeadraceError(
                "with ResumeCallback, a repeated dataset needs steps_per_epoch. "
                "Set it, or remove repeat() and give fit the number of passes as epochs"
            )
        self._unsaved_batches += batches
        if self._unsaved_batches >= self._save_freq:
            self._save(self._epoch)

    def on_test_begin(self, logs: Any = None) -> None:
        """Keep passes that are made for validation out of the position."""
        self._reader.is_validating = True

    def on_test_end(self, logs: Any = None) -> None:
        """Track new passes again."""
        self._reader.is_validating = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Save a checkpoint."""
        self._save(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        """Stop tracking the dataset."""
        self._reader.untrack()
        self.model._initial_epoch = None

    @property
    def _epochs_are_passes(self) -> bool:
        return self.params["steps"] is None and not self._reader.plan.is_stream

    @property
    def _pass_number(self) -> int:
        return (self._first_epoch or 0) + self._progress.passes_done

    def _resume_epoch(self, epoch: int) -> list[Cursors]:
        """Tell Keras which epoch to start at, and return where the passes of its first iterator start.

        Keras cuts every later iterator to the length of the first, and `repeat` ends at an empty pass.
        So the first iterator finishes the interrupted pass and then makes a full one, unless the
        interrupted pass is the last.
        """
        adds_full_pass = self._epochs_are_passes and epoch + 1 < self.params["epochs"]
        self.model._initial_epoch = epoch + adds_full_pass  # As Keras's own BackupAndRestore does.
        counts_steps = self.params["steps"] is not None and not self._reader.plan.is_stream
        return (
            [self._start_cursors, self._topic_range.starts]
            if adds_full_pass or counts_steps
            else [self._start_cursors]
        )

    def _restore_weights(self, path: Path) -> None:
        if not self.model.built:
            raise ConfigError(
                "ResumeCallback cannot restore a model that is not built; call it on a batch first"
            )
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        self.model.load_weights(path)

    def _steps_in_execution(self) -> int:
        """The number of steps just taken. Keras's batch index counts a short execution as a full one.

        The optimizer's count is right, unless loss scaling skipped a step or a custom step does not apply
        it exactly once. Then this returns a full execution, and FitProgress stops at the end of the data.
        """
        most: int = self.model.steps_per_execution
        before, self._iterations = self._iterations, self._optimizer_iterations()
        applied = self._iterations - before
        skips = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)
        return applied if 0 < applied < most and not skips else most

    def _optimizer_iterations(self) -> int:
        """Not `iterations`, which under gradient accumulation counts only the updates."""
        return int(self.model.optimizer._iterations.numpy())

    def _save(self, fit_epoch: int) -> None:
        if self.params["steps"] is None:
            # Without steps_per_epoch an epoch is a pass, and a finished one may yet grow with its topic.
            fit_epoch = self._pass_number
        position = self._topic_range.position(self._progress.cursors() or self._start_cursors)
        _write_checkpoint(self._folder, self.model, position, fit_epoch, self._options)
        self._unsaved_batches = 0


def _write_checkpoint(folder: Path, model: Any, position: Position, epoch: int, options: Json) -> None:
    """The weights get a new name each time, so replacing the file that names them commits both at once."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = folder / f"{_WEIGHTS_PREFIX}{uuid.uuid4().hex}{_WEIGHTS_SUFFIX}"
    model.save_weights(weights)
    draft = folder / f"{CHECKPOINT_FILE}.tmp"
    draft.write_text(Checkpoint(weights.name, position.to_json(), epoch, options).to_json())
    fsync(weights, draft, folder)
    draft.replace(folder / CHECKPOINT_FILE)
    fsync(folder)
    for older in set(folder.glob(f"{_WEIGHTS_PREFIX}*{_WEIGHTS_SUFFIX}")) - {weights}:
        older.unlink()
