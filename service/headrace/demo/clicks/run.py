"""Joins the week's events on an embedded broker, and runs the tutorial's program on the result."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import yaml

from headrace.config import Config
from headrace.demo.broker import EmbeddedBroker
from headrace.demo.clicks.events import PARTITIONS, events
from headrace.demo.workspace import QUIET_TENSORFLOW, isolated_config, new_folder
from headrace.errors import HeadraceError
from headrace.ingest.service import Service
from headrace.kafka.sender import Sender
from headrace.monitor.logs import configure_logging
from headrace.shards.dataset import Dataset
from headrace.text import counted

_CONFIG, _PROGRAM, _JOINED = "headrace.yaml", "train.py", "dataset/ctr"
# By the package that it needs, the program's argument.
_FRAMEWORKS = {"tensorflow": "keras", "torch": "torch"}


def run_clicks_demo(output: Path, echo: Callable[[str], None]) -> None:
    folder = new_folder(output)
    for file in files("headrace.demo.clicks").joinpath("project").iterdir():
        if file.is_file():
            (folder / file.name).write_bytes(file.read_bytes())
    with EmbeddedBroker() as broker:
        settings = yaml.safe_load((folder / _CONFIG).read_text())
        config = isolated_config(settings | {"kafka": broker.properties}, folder / _CONFIG)
        configure_logging(config.log)
        for topic, partitions in PARTITIONS.items():
            broker.create_topic(topic, partitions)
        sent = ", ".join(f"{count:,} to {topic}" for topic, count in _send(config).items())
        echo(f"Sent a week of messages to an embedded broker: {sent}.")
        echo(f"Ingesting and joining them in {folder}.")
        Service(config, until_end=True).run()
    records = sum(shard.count for shard in Dataset(folder / _JOINED).shards())
    echo(f"Wrote {counted(records, 'joined record')} to {folder / _JOINED}.")
    framework = next((name for package, name in _FRAMEWORKS.items() if find_spec(package)), None)
    if framework:
        echo(f"Training and serving a model, with `python {_PROGRAM} {framework}`.")
        _train(folder, framework)
    else:
        echo("No model was trained, because neither TensorFlow nor PyTorch is installed.")
    echo(f"\nNext:\n\ncd {shlex.quote(str(folder))}\nheadrace inspect {_JOINED}")
    if not framework:
        echo("pip install torch")
    echo(f"python {_PROGRAM} {framework or 'torch'}")


def _send(config: Config) -> dict[str, int]:
    with ExitStack() as stack:
        senders = {topic: stack.enter_context(Sender(config.kafka, topic)) for topic in PARTITIONS}
        for topic, key, fields in events():
            senders[topic].send(json.dumps(fields, default=_as_text).encode(), key=key.encode())
    return {topic: sender.sent for topic, sender in senders.items()}


def _as_text(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")


def _train(folder: Path, framework: str) -> None:
    """As the user would. The program reads the config, which must not be pointed at a real store."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
    command = [sys.executable, _PROGRAM, framework]
    if code := subprocess.run(command, cwd=folder, env=QUIET_TENSORFLOW | inherited).returncode:
        raise HeadraceError(f"{folder / _PROGRAM} failed, with exit code {code}")
