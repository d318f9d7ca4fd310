"""The demo's surroundings: a broker, a registry, a folder and a config that joins them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from headrace.config import Config, load_config
from headrace.demo import telemetry
from headrace.demo.broker import EmbeddedBroker
from headrace.demo.registry import EmbeddedRegistry
from headrace.errors import HeadraceError

CONFIG_NAME = "headrace.yaml"

_TOPIC = {
    "features": {"overrides": {"tyre_kpa": {"shape": [4]}}},
    "splits": {"by": "vehicle", "fractions": {"train": 0.9, "eval": 0.1}},
}


def new_folder(parent: Path) -> Path:
    """Each run has its own: a dataset belongs to one topic, and the embedded topic is new each time."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := parent / f"run-{number}").mkdir()
                break
    except OSError as error:
        raise HeadraceError(
            f"cannot write under {parent}: {error.strerror}; choose a folder with --output"
        ) from None
    return folder


@contextmanager
def stage(folder: Path) -> Iterator[Config]:
    with EmbeddedBroker() as broker, EmbeddedRegistry() as registry:
        broker.create_topic(telemetry.TOPIC, telemetry.PARTITIONS)
        settings: dict[str, Any] = {
            "kafka": broker.properties,
            "schema_registry": registry.properties,
            "output": {"path": ".", "roll": {"age": "30s"}},
            "http": {"port": 0},
            "log": {"level": "warning"},
            "topics": {telemetry.TOPIC: _TOPIC},
        }
        (folder / CONFIG_NAME).write_text(yaml.safe_dump(settings, sort_keys=False))
        # The environment may move the status page, but must not point the demo at a real broker or store.
        ambient = load_config(folder / CONFIG_NAME)
        config = Config.model_validate(settings, context={"folder": folder})
        yield config.model_copy(update={"http": ambient.http, "log": ambient.log})
