"""Runs the demo from end to end on an embedded broker and registry, and prints what is happening."""

import json
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from headrace.batches import read_shards
from headrace.config import Config
from headrace.demo import telemetry
from headrace.demo.broker import EmbeddedBroker
from headrace.demo.feed import MESSAGES_PER_SECOND, feed
from headrace.demo.registry import EmbeddedRegistry
from headrace.demo.workspace import QUIET_TENSORFLOW, isolated_config, new_folder
from headrace.ingest.service import Service
from headrace.monitor.logs import configure_logging
from headrace.shards.dataset import Dataset
from headrace.text import byte_size, counted

_CONFIG_NAME = "headrace.yaml"

_TOPIC_SETTINGS = {
    "features": {"overrides": {"tyre_kpa": {"shape": [4]}}},
    "splits": {"by": "vehicle", "fractions": {"train": 0.9, "eval": 0.1}},
}
_TICK_SECONDS = 0.1
_SHOWN_FEATURES = ["speed_kph", "engine.*"]
_LABEL = "failing"
_SHOWN_ROWS = 4
# The Python is not indented, so that it can be pasted.
_HOW_TO_READ = """
Look at it:

headrace inspect {quoted}

Read it in Python:

import headrace
path = {path}
batches = headrace.read_shards(path, split="train", label="{label}")
features, label = next(iter(batches))
print(features["engine.rpm"][:5], label[:5])

These are NumPy arrays. For tensors, use batches.to_torch() or batches.to_tensorflow().
"""


def run_demo(output: Path, stop: threading.Event | None, echo: Callable[[str], None]) -> None:
    """Ingest a stream until `stop` is set. Without `stop`, ingest a fixed sample and read it back."""
    folder = new_folder(output)
    with _embedded_services(folder) as config:
        configure_logging(config.log)
        demo = _Demo(config, folder, echo)
        if stop is not None:
            demo.ingest_until(stop)
        else:
            demo.ingest_once()
            if find_spec("tensorflow"):
                demo.train()
            else:
                demo.show_batches()


@contextmanager
def _embedded_services(folder: Path) -> Iterator[Config]:
    """Start a broker and a registry, and yield a config for them that is also saved in `folder`."""
    with EmbeddedBroker() as broker, EmbeddedRegistry() as registry:
        broker.create_topic(telemetry.TOPIC, telemetry.PARTITIONS)
        settings: dict[str, Any] = {
            "kafka": broker.properties,
            "schema_registry": registry.properties,
            "output": {"path": ".", "roll": {"age": "30s"}},
            "http": {"port": 0},
            "log": {"level": "warning"},
            "topics": {telemetry.TOPIC: _TOPIC_SETTINGS},
        }
        (folder / _CONFIG_NAME).write_text(yaml.safe_dump(settings, sort_keys=False))
        yield isolated_config(settings, folder / _CONFIG_NAME)


class _Demo:
    def __init__(self, config: Config, folder: Path, echo: Callable[[str], None]) -> None:
        self._config, self._folder, self._echo = config, folder, echo
        self._dataset = folder / telemetry.TOPIC

    def ingest_once(self) -> None:
        sent = feed(self._config, telemetry.MESSAGES, threading.Event())
        self._echo(f"Sent {counted(sent, 'Avro message')} to an embedded broker, a few of them cut short.")
        self._echo(f"Ingesting into {self._dataset}.")
        Service(self._config, until_end=True).run()
        self._show_summary()

    def ingest_until(self, stop: threading.Event) -> None:
        service = Service(self._config)
        with ThreadPoolExecutor() as pool:
            jobs: list[Future[Any]] = [pool.submit(service.run), pool.submit(feed, self._config, None, stop)]
            start_shown = False
            # Not stop.wait(): a signal handler sets the event, and would need the lock that wait() takes.
            while not stop.is_set() and not any(job.done() for job in jobs):
                if service.started.is_set() and not start_shown:
                    self._show_start(service.url)
                    start_shown = True
                time.sleep(_TICK_SECONDS)
            stop.set()
            service.stop()
        for job in jobs:
            job.result()
        if self._dataset.exists():
            self._show_summary()

    def show_batches(self) -> None:
        self._echo("Reading the training split. With TensorFlow installed, the demo trains a model on it.")
        batches: list[Any] = list(
            read_shards(self._dataset, split="train", shuffle=True, features=_SHOWN_FEATURES, label=_LABEL)
        )
        records = counted(sum(len(labels) for _, labels in batches), "record")
        self._echo(f"One shuffled epoch has {records} in {len(batches)} batches. This is the first:\n")
        features, labels = batches[0]
        arrays = features | {f"{_LABEL} (the label)": labels}
        width = max(map(len, arrays))
        for name, array in arrays.items():
            values = " ".join(f"{value:g}" for value in array[:_SHOWN_ROWS].tolist())
            self._echo(f"{name:{width}}  {array.dtype.name:7}  {array.shape}  {values} ...")

    def train(self) -> None:
        self._echo("Training a small model to spot failing engines.")
        for name, value in QUIET_TENSORFLOW.items():
            os.environ.setdefault(name, value)
        from headrace.demo.model import train

        losses, accuracy = train(self._dataset)
        self._echo(f"Loss by epoch: {', '.join(f'{loss:.3f}' for loss in losses)}.")
        self._echo(f"Accuracy on vehicles that it has not seen: {accuracy:.1%}.")

    def _show_start(self, url: str) -> None:
        self._echo(
            f"Sending about {MESSAGES_PER_SECOND} messages a second, and writing them to {self._dataset}."
        )
        self._echo(f"Status page: {url}")
        self._echo(f"The config is {self._folder / _CONFIG_NAME}. Press Ctrl-C to stop.")

    def _show_summary(self) -> None:
        dataset = Dataset(self._dataset)
        shards = dataset.shards()
        records = counted(sum(shard.count for shard in shards), "record")
        size = byte_size(sum(shard.size for shard in shards))
        dead_letters = counted(sum(file.count for file in dataset.dead_letter_files()), "dead letter")
        self._echo(f"Wrote {records} in {counted(len(shards), 'shard')} ({size}), and {dead_letters}.")
        self._echo(
            _HOW_TO_READ.format(
                path=json.dumps(str(self._dataset), ensure_ascii=False),
                label=_LABEL,
                quoted=shlex.quote(str(self._dataset)),
            )
        )
