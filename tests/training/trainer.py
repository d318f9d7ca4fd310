"""A model that counts in its weights how often it has met each trip, and a program that trains it."""

import json
import os
import signal
import sys

import keras
import tensorflow as tf

import headrace

MOST_TRIPS = 1000


class Tally(keras.Model):
    def __init__(self, steps_per_execution=1, optimizer="sgd"):
        super().__init__()
        self.counts = self.add_weight(shape=[MOST_TRIPS], initializer="zeros", trainable=False)
        self.weight = self.add_weight(shape=[], initializer="ones")
        self.built = True
        self.compile(optimizer, steps_per_execution=steps_per_execution, jit_compile=False)

    def call(self, batch):
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(batch["id"], MOST_TRIPS), 0))
        return self.weight * tf.cast(batch["id"], tf.float32)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return tf.reduce_mean(y_pred)

    def seen(self):
        """Each id, as often as it was trained on."""
        return [id for id, count in enumerate(self.counts.numpy()) for _ in range(int(count))]


class Crash(Exception):
    pass


def crash():
    raise Crash


class After(keras.callbacks.Callback):
    """Acts after so many executions, counted over all epochs."""

    def __init__(self, executions, act=crash):
        self._left, self._act = executions, act

    def on_train_batch_end(self, batch, logs=None):
        self._left -= 1
        if self._left == 0:
            self._act()


def train(dataset, folder, *more_callbacks, model=None, save_freq=1, feed=None, **options):
    model = model or Tally()
    callbacks = [headrace.ResumeCallback(dataset, folder, save_freq=save_freq), *more_callbacks]
    model.fit(dataset if feed is None else feed, callbacks=callbacks, shuffle=False, verbose=0, **options)
    return model


if __name__ == "__main__":
    config, topic, folder = json.loads(sys.argv[1]), *sys.argv[2:]
    kill = After(5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    dataset = headrace.kafka_dataset(config, topic, features="id", batch_size=16)
    train(dataset, folder, kill, model=Tally(steps_per_execution=3), save_freq=6)
