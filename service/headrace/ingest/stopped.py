"""The topics that have stopped, and when that ends the process."""

import logging
from collections.abc import Collection

from headrace.errors import HeadraceError
from headrace.monitor.monitor import Monitor

logger = logging.getLogger(__name__)


class StoppedTopics:
    """The topics that cannot go on. The others do."""

    def __init__(self, names: Collection[str], monitor: Monitor) -> None:
        self._names, self._monitor = names, monitor
        self._errors: dict[str, HeadraceError] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._errors

    def __len__(self) -> int:
        return len(self._errors)

    def add(self, name: str, error: HeadraceError) -> None:
        if name not in self._errors:
            self._errors[name] = error
            self._monitor.topics[name].stopped(error)
            if len(self._errors) < len(self._names):  # Otherwise the process is about to end with it.
                logger.error("Topic %s has stopped, and the others go on: %s", name, error)

    def raise_if_all(self) -> None:
        if len(self._errors) == len(self._names):
            self.raise_if_any()

    def raise_if_any(self) -> None:
        errors = list({str(error): error for error in self._errors.values()}.values())
        if len(errors) > 1:
            lines = [f"{len(self._errors)} topics have stopped:", *map(str, errors)]
            raise HeadraceError("\n".join(lines))
        if errors:
            raise errors[0]
