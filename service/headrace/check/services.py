"""Checks the broker, the registry and the store, and then each topic if the services that it needs work."""

import threading
import time
import uuid
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from headrace.check.findings import Finding, TopicSample, failure
from headrace.check.joins import check_joins
from headrace.check.topic import TopicCheck
from headrace.config import Config, OutputConfig
from headrace.decode.registry import Registry, open_registry
from headrace.errors import HeadraceError
from headrace.features.feature import FeatureSet
from headrace.ingest.topic_set import check_schema_files
from headrace.kafka.clients import check_properties
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import TopicDenied
from headrace.kafka.properties import group_id
from headrace.shards.stores.location import open_store
from headrace.shards.stores.store import Store
from headrace.text import counted

_BROKER_TIMEOUT_SECONDS = 5

# Only a few writers race, because a store may queue them behind a lock: SeaweedFS takes seconds for each.
_WRITERS = 3
_MAX_RACES = 20
_RACE_SECONDS = 1

_NO_MATCH = (
    "it matches no topic, apart from any that another entry takes or that this user may not see. "
    "`run` waits for one"
)


def check_all(config: Config) -> Iterator[Finding | TopicSample]:
    """Yield each result as it is found. After a failure, the checks that can still run do."""
    check_properties(config.kafka)
    registry = open_registry(config)
    counts = (
        (len(config.topic_names), "topic"),
        (len(config.topic_globs), "glob"),
        (len(config.joins), "join"),
    )
    yield Finding("ok", "config", " and ".join(counted(count, noun) for count, noun in counts if count))
    with Cluster(config.kafka, timeout_seconds=_BROKER_TIMEOUT_SECONDS) as cluster:
        has_broker = yield from _check_broker(cluster)
        has_registry = registry is not None and (yield from _check_registry(registry))
        has_store = yield from _check_store(config.output)
        if not has_broker:
            return
        names = config.topic_names + (yield from _check_globs(config, cluster))
        if config.output and names:
            yield from _check_permissions(cluster, group_id(config), names)
        features: dict[str, FeatureSet] = {}
        for name in names:
            if has_registry or not any(each.uses_registry for each in config.topic(name).parts):
                for item in TopicCheck(config, name, cluster, registry, config.output if has_store else None):
                    if isinstance(item, TopicSample):
                        features[name] = item.batch.features
                    yield item
        yield from check_joins(config, features, has_store)


def _check_broker(cluster: Cluster) -> Generator[Finding, None, bool]:
    try:
        yield Finding("ok", "broker", f"a cluster of {counted(cluster.broker_count(), 'broker')}")
    except HeadraceError as error:
        yield failure("broker", error)
        return False
    return True


def _check_globs(config: Config, cluster: Cluster) -> Generator[Finding, None, list[str]]:
    """Return the topics that fall under a glob."""
    try:
        listed = sorted(cluster.topic_names()) if config.topic_globs else []
    except HeadraceError as error:
        yield failure("broker", error)
        return []
    entries = {name: config.entry_for(name) for name in listed if name not in config.topics}
    for glob in config.topic_globs:
        if count := sum(entry == glob for entry in entries.values()):
            yield Finding("ok", glob, f"it matches {counted(count, 'topic')}")
            continue
        yield Finding("warning", glob, _NO_MATCH)
        try:
            check_schema_files(glob, config.topics[glob])
        except HeadraceError as error:
            yield failure(glob, error)
    return [name for name, entry in entries.items() if entry]


def _check_permissions(cluster: Cluster, group: str, topics: Iterable[str]) -> Iterator[Finding]:
    """Ask the broker directly, since sampling uses no group and reads nothing from an empty topic."""
    for topic in topics:
        try:
            cluster.check_may_consume(group, topic)
        except TopicDenied as error:
            yield failure(topic, error)
        except HeadraceError as error:
            yield failure("group", error)
            return
    yield Finding("ok", "group", f"this user may read group {group!r}")


def _check_registry(registry: Registry) -> Generator[Finding, None, bool]:
    try:
        registry.ping()
    except HeadraceError as error:
        yield failure("registry", error)
        return False
    yield Finding("ok", "registry", "it answers")
    return True


def _check_store(output: OutputConfig | None) -> Generator[Finding, None, bool]:
    if output is None:
        yield Finding("warning", "store", "there is no `output`: `kafka_dataset` needs none, but `run` does")
        return False
    try:
        with closing(open_store(output.path, output.options)) as store:
            check_atomic_create(store)
    except HeadraceError as error:
        yield failure("store", error)
        return False
    yield Finding("ok", "store", f"{store.location} is writable, and creates files atomically")
    return True


def check_atomic_create(store: Store) -> None:
    """Race several writers to create one file, and raise unless at most one wins and its bytes stay.

    Every commit relies on create-if-absent, and some S3-compatible stores accept the condition but ignore it.
    The check leaves no file or folder behind.
    """
    deadline = time.monotonic() + _RACE_SECONDS
    with _removing_new_folders(store.local_path("")), ThreadPoolExecutor(_WRITERS) as pool:
        for _ in range(_MAX_RACES):
            path = f"_probe-{uuid.uuid4().hex}.tmp"
            try:
                _race(store, path, pool)
            finally:
                store.delete(path)
            if time.monotonic() > deadline:
                return


def _race(store: Store, path: str, pool: ThreadPoolExecutor) -> None:
    start = threading.Barrier(_WRITERS)

    def create(writer: int) -> bool:
        return store.create(path, bytes([writer]), scratch=f"{writer}{path}")

    def run(writer: int) -> bool:
        start.wait()
        return create(writer)

    runs = [pool.submit(run, writer) for writer in range(_WRITERS)]
    for each in runs:
        each.exception()  # All must end before the file is deleted.
    winners = [bytes([writer]) for writer, each in enumerate(runs) if each.result()]
    late_create_won = create(_WRITERS)
    # Having no winner is allowed: a retried request is told that its own file exists.
    if late_create_won or winners not in ([], [store.read(path)]):
        raise HeadraceError(
            f"{store.location} let more than one writer create the same file, so records could be lost or "
            "doubled there. Use a store that has conditional writes (If-None-Match)"
        )


@contextmanager
def _removing_new_folders(root: Path | None) -> Iterator[None]:
    absent = [folder for folder in (root, *root.parents) if not folder.exists()] if root else []
    try:
        yield
    finally:
        for folder in absent:
            with suppress(OSError):  # A writer has put files there since.
                folder.rmdir()
