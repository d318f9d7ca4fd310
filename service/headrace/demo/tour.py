"""Runs the demo from end to end, and says what is happening."""

import json
import os
import shlex
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from headrace.config import Config
from headrace.demo import telemetry
from headrace.demo.feed import MESSAGES_PER_SECOND, feed
from headrace.demo.stage import CONFIG_NAME
from headrace.ingest.service import Service
from headrace.shards.dataset import Dataset
from headrace.text import byte_size, counted

_TICK_SECONDS = 0.1
# The Python is not indented, so that it can be pasted.
_HOW_TO_READ = """
Look at it:

headrace inspect {quoted}

Read it in TensorFlow:

import headrace
path = {path}
batches = headrace.shard_dataset(path, split="train", label="failing")
features, label = next(iter(batches))
print(features["engine.rpm"][:5], label[:5])
"""


class Tour:
    def __init__(self, config: Config, folder: Path, say: Callable[[str], None]) -> None:
        self._config, self._folder, self._say = config, folder, say
        self._dataset = folder / telemetry.TOPIC

    def ingest_once(self) -> None:
        sent = feed(self._config, telemetry.MESSAGES, threading.Event())
        self._say(f"Sent {counted(sent, 'Avro message')} to an embedded broker, a few of them cut short.")
        self._say(f"Ingesting into {self._dataset}. A first run also compiles the kernels.")
        Service(self._config, until_end=True).run()
        self._report()

    def ingest_until(self, stop: threading.Event) -> None:
        service = Service(self._config)
        with ThreadPoolExecutor() as pool:
            jobs: list[Future[Any]] = [pool.submit(service.run), pool.submit(feed, self._config, None, stop)]
            announced = False
            # Not stop.wait(): a signal handler sets the event, and would need the lock that wait() takes.
            while not stop.is_set() and not any(job.done() for job in jobs):
                if service.started.is_set() and not announced:
                    self._announce(service.url)
                    announced = True
                time.sleep(_TICK_SECONDS)
            stop.set()
            service.stop()
        for job in jobs:
            job.result()
        if self._dataset.exists():
            self._report()

    def train(self) -> None:
        if find_spec("tensorflow") is None:
            self._say("With TensorFlow installed, the demo ends by training a small model on these shards.")
            return
        self._say("Training a small model to spot failing engines.")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its notice ignores the log level.
        from headrace.demo.model import train

        losses, accuracy = train(self._dataset)
        self._say(f"Loss by epoch: {', '.join(f'{loss:.3f}' for loss in losses)}.")
        self._say(f"Accuracy on vehicles that it has not seen: {accuracy:.1%}.")

    def _announce(self, url: str) -> None:
        self._say(
            f"Sending about {MESSAGES_PER_SECOND} messages a second, and writing them to {self._dataset}."
        )
        self._say(f"Status page: {url}")
        self._say(f"The config is {self._folder / CONFIG_NAME}. Press Ctrl-C to stop.")

    def _report(self) -> None:
        dataset = Dataset(self._dataset)
        shards = dataset.shards()
        records = counted(sum(shard.count for shard in shards), "record")
        size = byte_size(sum(shard.size for shard in shards))
        dead_letters = counted(sum(file.count for file in dataset.dead_letter_files()), "dead letter")
        self._say(f"Wrote {records} in {counted(len(shards), 'shard')} ({size}), and {dead_letters}.")
        self._say(
            _HOW_TO_READ.format(
                path=json.dumps(str(self._dataset), ensure_ascii=False),
                quoted=shlex.quote(str(self._dataset)),
            )
        )
