"""The topics that have stopped, and when that ends the process."""

import logging

from headrace.config import Config
from headrace.errors import HeadraceError
from headrace.kafka.errors import NoSuchTopic
from headrace.monitor.monitor import Monitor

logger = logging.getLogger(__name__)


class StoppedTopics:
    """The topics that cannot go on. The others do, and with a glob there may always be others."""

    def __init__(self, config: Config, monitor: Monitor) -> None:
        self._names, self._has_globs = set(config.topic_names), bool(config.topic_globs)
        self._monitor = monitor
        self._errors: dict[str, HeadraceError] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._errors

    def __len__(self) -> int:
        return len(self._errors)

    def add(self, name: str, error: HeadraceError) -> None:
        if name in self._errors:
            return
        self._errors[name] = error
        if not self.is_deleted(name):
            self._monitor.topics[name].stopped(error)
            if not self._are_all:  # Otherwise the process is about to end with it.
                logger.error("Topic %s has stopped, and the others go on: %s", name, error)

    def is_deleted(self, name: str) -> bool:
        """Whether a glob matched it and it is gone, which needs no decision from anyone."""
        return name not in self._names and isinstance(self._errors.get(name), NoSuchTopic)

    def forget(self, name: str) -> None:
        del self._errors[name]

    def raise_if_all(self) -> None:
        if self._are_all:
            self.raise_if_any()

    def raise_if_any(self) -> None:
        errors = list({str(error): error for error in self._errors.values()}.values())
        if len(errors) > 1:
            lines = [f"{len(self._errors)} topics have stopped:", *map(str, errors)]
            raise HeadraceError("\n".join(lines))
        if errors:
            raise errors[0]

    @property
    def _are_all(self) -> bool:
        return not self._has_globs and len(self._errors) == len(self._names)
