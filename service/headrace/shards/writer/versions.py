"""Holds the features file that a writer works under, and agrees on each new one with the other replicas."""

import logging
import threading
from dataclasses import replace

import msgspec
from msgspec import UNSET

from headrace.config import JoinConfig, OutputConfig, TopicConfig
from headrace.errors import Conflict, HeadraceError
from headrace.features.feature import ReaderSchema
from headrace.shards.log import paths
from headrace.shards.log.document import create_document
from headrace.shards.log.versions import (
    Begun,
    FeaturesFile,
    History,
    TimeTypes,
)
from headrace.shards.stores.store import Store
from headrace.shards.writer.version_choice import VersionChoice, first_version
from headrace.sink import StartOffsets
from headrace.text import printable

logger = logging.getLogger(__name__)


class SchemaVersions:
    """Shared by the workers of all of a topic's partitions."""

    def __init__(
        self, store: Store, topic: str, config: TopicConfig | JoinConfig, output: OutputConfig
    ) -> None:
        self._store = store
        self._configured = first_version(topic, config, output)
        self._evolves = self._configured.evolves
        self._lock = threading.Lock()
        self._history = History.read(store)
        self._known_number = self._history.next_number
        """Proposals are known to take account of the versions below this one."""
        self._version: FeaturesFile | None = None

    @property
    def is_new(self) -> bool:
        return self._history.is_new

    @property
    def version(self) -> FeaturesFile:
        assert self._version is not None, "pin() comes first"
        return self._version

    @property
    def pinned(self) -> ReaderSchema | None:
        newest = self._history.newest
        if newest is None or newest.reader is None or self._choice.supersedes(newest, None):
            return None
        if self.is_new and not (self._evolves or newest.reader.inferred):  # An edit may still change a unit.
            return replace(
                newest.reader, features=newest.reader.features.with_logical_types({}), known_units={}
            )
        return newest.reader

    @property
    def lacks_time_units(self) -> bool:
        """Whether its features may include times whose units were never recorded."""
        return not self.is_new and all(each.logical_types is UNSET for each in self._history.versions)

    def check(self, proposed: ReaderSchema | None) -> None:
        self._choice.choose(proposed, dict)

    def pin(self, proposed: ReaderSchema | None, start_offsets: StartOffsets) -> ReaderSchema | None:
        with self._lock:
            self._reread()
            while True:
                self._check_not_overtaken()
                version = self._choice.choose(proposed, start_offsets)
                path = paths.features_file(version.number)
                if version.number < self._history.next_number:
                    break
                self._record_times(version, proposed)  # First, so that nobody sees the version without them.
                is_ours = create_document(self._store, path, version, _scratch())
                self._known_number += is_ours
                self._reread()
            self._store.sync([path])
            self._version = version
            reader = self._choice.reader_in_force(version, proposed)
            self._record_times(version, reader)
        if len(version.features) < len(self._history.versions[-1].features):
            logger.warning(
                "%s has newer features than this config gives; writing on at version %d",
                self._store.location,
                version.number,
            )
        elif proposed and proposed.excluded:
            logger.warning(
                "%s: these features are now left out, for readers too: %s",
                self._store.location,
                printable(", ".join(sorted(proposed.excluded))),
            )
        return reader

    def confirm(self) -> None:
        """Raise if another writer's settings have superseded ours. That can happen only while it is new."""
        with self._lock:
            if self.is_new:
                self._reread()

    def begin(self) -> None:
        """Fix the dataset's settings, just before its first non-empty entry. The first writer wins."""
        with self._lock:
            while self.is_new:
                self._reread()
                create_document(self._store, paths.BEGUN, Begun(base=self.version.base), _scratch())
                self._store.sync([paths.BEGUN])
                self._reread()

    def raise_format(self, format: int) -> None:
        with self._lock:
            self._reread()
            raise_format(self._store, format)
            self._reread()

    @property
    def _choice(self) -> VersionChoice:
        return VersionChoice(self._history, self._configured, self._store.location)

    def _check_not_overtaken(self) -> None:
        """A proposal that does not extend the newest version would drop what another replica has added."""
        is_overtaken = self._known_number < self._history.next_number
        self._known_number = self._history.next_number
        if is_overtaken and self._evolves:
            raise Conflict("another replica has changed the dataset's features")

    def _record_times(self, version: FeaturesFile, reader: ReaderSchema | None) -> None:
        if reader is None or version.logical_types is not UNSET:
            return
        if times := reader.time_units:
            path = paths.time_types_file(version.number)
            create_document(self._store, path, TimeTypes(logical_types=times), _scratch())

    def _reread(self) -> None:
        history = History.read(self._store, self._history)
        if self._version is not None and _untyped(self._version) not in map(_untyped, history.versions):
            raise HeadraceError(
                f"{self._store.location} was deleted, or was started afresh by a writer with other settings. "
                "Give all replicas the same config, and start again"
            )
        self._history = history


def raise_format(store: Store, format: int) -> None:
    """Add a version that releases which know only earlier formats refuse to open."""
    while (newest := (history := History.read(store)).versions[-1]).format < format:
        raised = msgspec.structs.replace(newest, number=history.next_number, format=format)
        create_document(store, paths.features_file(raised.number), raised, _scratch())
    store.sync([paths.features_file(newest.number)])


def _untyped(version: FeaturesFile) -> FeaturesFile:
    """A version is the same one before and after its TimeTypes appear."""
    return msgspec.structs.replace(version, logical_types=UNSET)


def _scratch() -> str:
    """Publishing any entry of partition 0 deletes what a crash leaves here."""
    return paths.new_staged(0, 0)
