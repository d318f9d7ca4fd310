"""Saves a model together with its place in a topic, and restores both."""

import os
from pathlib import Path
from typing import Any

import keras

from headrace.errors import ConfigError, HeadraceError
from headrace.training.checkpoint import Checkpoint
from headrace.training.kafka_dataset import resumable
from headrace.training.position import Cursors, Position
from headrace.training.selection import positive


class ResumeCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Makes `fit` go on from the last batch that the saved weights were trained on.

    `dataset` is what `kafka_dataset` returned. `fit` may get it mapped or prefetched, but not shuffled,
    filtered or rebatched: the position is worked out from the number of steps taken. It may be
    repeated only under `steps_per_epoch`.
    It saves into `folder` every `save_freq` batches, and at the end of each epoch.
    """

    def __init__(self, dataset: Any, folder: str | os.PathLike[str], *, save_freq: int = 1000) -> None:
        super().__init__()
        if dataset not in resumable:
            raise ConfigError(
                "ResumeCallback needs the very dataset that kafka_dataset returned, before any map, and "
                "without cache=. To resume a cached dataset by epochs, use keras.callbacks.BackupAndRestore"
            )
        self._source, self._folder = resumable[dataset], Path(folder)
        self._extent = self._source.plan.extent
        self._save_freq = positive(save_freq, "save_freq")

    def on_train_begin(self, logs: Any = None) -> None:
        saved = Checkpoint.load(self._folder)
        self._began_at = (
            self._extent.resumed(Position.from_json(saved.position)) if saved else self._extent.starts
        )
        self._first_epoch = saved.epoch if saved else None
        passes = [self._began_at]
        if saved:
            self._restore_weights(self._folder / saved.weights)
            passes = self._resume_epoch(saved.epoch)
        self._journal = self._source.track(passes)
        self._iterations, self._unsaved_batches = self._optimizer_iterations(), 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._first_epoch is None:
            self._first_epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        batches = self._journal.advance(self._steps_in_execution())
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

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self._source.untrack()
        self.model._initial_epoch = None

    @property
    def _epochs_are_passes(self) -> bool:
        return self.params["steps"] is None and not self._source.plan.follows

    @property
    def _pass_number(self) -> int:
        return (self._first_epoch or 0) + self._journal.passes_done

    def _resume_epoch(self, epoch: int) -> list[Cursors]:
        """Tell Keras where to go on, and return the passes of its first iterator.

        Keras cuts every later iterator to the length of the first, and `repeat` ends at an empty pass.
        So the rest of an interrupted pass leads into a whole one, unless it is all that is left to do.
        """
        leads_on = self._epochs_are_passes and epoch + 1 < self.params["epochs"]
        self.model._initial_epoch = epoch + leads_on  # As Keras's own BackupAndRestore does.
        counts_steps = self.params["steps"] is not None and not self._source.plan.follows
        return [self._began_at, self._extent.starts] if leads_on or counts_steps else [self._began_at]

    def _restore_weights(self, path: Path) -> None:
        if not self.model.built:
            raise ConfigError(
                "ResumeCallback cannot restore a model that is not built; call it on a batch first"
            )
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        self.model.load_weights(path)

    def _steps_in_execution(self) -> int:
        """Under steps_per_execution, the batch index counts steps that a short execution never took.

        The optimizer knows, unless loss scaling skipped it or a custom step does not apply it once. Then
        the execution counts as full, which the journal cuts short where the data ended.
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
        position = self._extent.position(self._journal.cursors() or self._began_at)
        Checkpoint.save(self._folder, self.model.save_weights, position.to_json(), fit_epoch)
        self._unsaved_batches = 0
