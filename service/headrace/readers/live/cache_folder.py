"""A folder of decoded ranges. An entry is filled under a temporary name, and renamed when complete.

<key>/batches.*      what tf.data.Dataset.cache wrote for kafka_dataset, or the blocks of read_kafka
<key>/entry.json     the topic, the sizes of those files, and what the pass left out
<key>-<n>/           an entry that lacks n messages whose schemas the registry did not know
<key>.schema.json    a reader schema that had to be taken from a message
*.filling/           an entry being filled. The lock on its `in-use` file is released if the process dies
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.config import Config
from headrace.errors import ConfigError, Reason
from headrace.features.feature import FeatureSet, LogicalType, ReaderSchema, SchemaText
from headrace.readers import versioned
from headrace.readers.live.ranges import TopicRange
from headrace.readers.live.read_pass import bad_message_kind, report_skips
from headrace.shards.stores.local import fsync

VERSION = 1
"""Part of every key. Raise it when the packing, or what a message decodes to by default, changes."""

MEMORY = "memory"
"""The one value of `cache` that names no folder."""
PREFIX = "batches"

_KEY_CHARACTERS = 32
_ENTRY, _IN_USE, _FILLING = "entry.json", "in-use", ".filling"
_NOT_IN_KEY: dict[str, Any] = {"schema_paths": True, "key": {"schema_paths"}, "start": True, "folders": True}
_ENTRY_KIND, _SCHEMA_KIND = "cache entry", "cached schema"


class CacheFolder:
    """The entries that a cache folder has for one range of a topic."""

    def __init__(self, folder: str | os.PathLike[str], config: Config, topic_range: TopicRange) -> None:
        if not isinstance(folder, str | os.PathLike) or not folder or "://" in str(folder):
            raise ConfigError(f'cache: expected "memory" or a local folder, not {folder!r}')
        self._folder, self._topic = Path(folder).expanduser().absolute(), topic_range.topic.name
        self._range_key = _range_key(config, topic_range)
        self._has_registry = any(each.uses_registry for each in config.topic(self._topic).parts)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cache: cannot make the folder {self._folder}: {error.strerror}") from None

    def schema(self, find: Callable[[], ReaderSchema]) -> ReaderSchema:
        """Return the saved schema, or `find` and save it. Finding it again would fetch messages."""
        path = self._folder / f"{self._key()}.schema.json"
        if not path.exists():
            draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
            draft.write_text(versioned.dump(_SCHEMA_KIND, VERSION, schema_to_json(find())))
            fsync(draft)
            draft.replace(path)
        with versioned.parsed(_SCHEMA_KIND, VERSION, path.read_bytes(), str(path)) as stored:
            return schema_from_json(stored)

    def entry(self, schema: ReaderSchema, contents: list[Any]) -> Path:
        """The name of an entry. `contents` is all else that decides what its files hold."""
        untyped = replace(schema, features=schema.features.with_logical_types({}))  # They change no values.
        return self._folder / self._key(schema_to_json(untyped), contents)

    def has(self, entry: Path) -> bool:
        """Whether the entry is complete. If so, this logs what the pass that filled it left out."""
        self._remove_abandoned()
        skipped = _load_entry(entry)
        report_skips(self._topic, skipped or {})
        return skipped is not None

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder in which to write files whose names start with PREFIX, and then to `publish`."""
        staging = self._folder / f"{uuid.uuid4().hex}{_FILLING}"
        staging.mkdir(parents=True)
        try:
            with (staging / "unlocked").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(staging / _IN_USE)  # Only now can `_remove_abandoned` see it.
                yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def publish(self, staging: Path, entry: Path, skipped: dict[str, int]) -> Path:
        """Return the name that the entry got."""
        fields = {"topic": self._topic, "sizes": _sizes(staging), "skipped": skipped}
        (staging / _ENTRY).write_text(versioned.dump(_ENTRY_KIND, VERSION, fields))
        unknown = skipped.get(bad_message_kind(Reason.UNKNOWN_SCHEMA))
        if self._has_registry and unknown:
            # The registry may yet learn these schemas, so use a name that later runs do not look up.
            # Runs that skip the same number of messages share it.
            entry = entry.with_name(f"{entry.name}-{unknown}")
            _load_entry(entry)  # Removes one that is damaged.
        _rename(staging, entry)
        return entry

    def _key(self, *parts: Any) -> str:
        fields = json.dumps([VERSION, self._range_key, *parts], sort_keys=True)
        return hashlib.sha256(fields.encode()).hexdigest()[:_KEY_CHARACTERS]

    def _remove_abandoned(self) -> None:
        """Remove the unfinished entries of processes that were killed."""
        for path in self._folder.glob(f"*{_FILLING}/{_IN_USE}"):
            with suppress(OSError), path.open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)


def _load_entry(entry: Path) -> dict[str, int] | None:
    """Return a complete entry's skip counts. An entry that lost a file to a temp-file cleaner is removed."""
    if not entry.exists():
        return None
    with suppress(FileNotFoundError):
        text = (entry / _ENTRY).read_bytes()
        with versioned.parsed(_ENTRY_KIND, VERSION, text, str(entry)) as stored:
            if stored["sizes"] == _sizes(entry):
                return dict(stored["skipped"])
    shutil.rmtree(entry, ignore_errors=True)
    return None


def _sizes(entry: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in entry.glob(f"{PREFIX}.*")}


def _rename(staging: Path, entry: Path) -> None:
    fsync(*staging.iterdir(), staging)
    try:
        staging.rename(entry)
    except OSError:
        if not entry.exists():  # Otherwise another process got there first, with the same batches.
            raise
    (entry / _IN_USE).unlink(missing_ok=True)


def _range_key(config: Config, topic_range: TopicRange) -> list[Any]:
    settings = config.topic(topic_range.topic.name)
    cluster = topic_range.topic.id or config.kafka["bootstrap.servers"]
    return [
        cluster,
        topic_range.position(topic_range.starts).to_json(),
        topic_range.stops,
        # Without the defaults, a release that adds a setting keeps its keys.
        settings.model_dump(mode="json", exclude=_NOT_IN_KEY, exclude_defaults=True),
        settings.schema_digests(),
        *_registry_addresses(config),
        *{config.aws.glue_registry for each in settings.parts if each.framing == "glue"},
    ]


def _registry_addresses(config: Config) -> list[str]:
    """Another registry may give the same id to another schema. Credentials change nothing."""
    urls = config.schema_registry["url"].split(",") if config.schema_registry else []
    return sorted(re.sub(r"(?<=//).*@", "", url.strip()).rstrip("/") for url in urls)


def schema_to_json(schema: ReaderSchema) -> dict[str, Any]:
    types = {source: each.value for source, each in schema.features.logical_types.items()}
    later = {"types": types, "key": schema.key and vars(schema.key), "envelope": schema.envelope}
    # Caches are found by this JSON, so the keys that the first release lacked appear only when they are used.
    used = {name: value for name, value in later.items() if value and value != "none"}
    return vars(schema.value) | {"features": schema.features.to_json()} | used


def schema_from_json(stored: Mapping[str, Any]) -> ReaderSchema:
    types = {source: LogicalType(each) for source, each in dict(stored.get("types", {})).items()}
    features = FeatureSet.from_json(stored["features"]).with_logical_types(types)
    key, envelope = stored.get("key") and SchemaText(**stored["key"]), stored.get("envelope", "none")
    return ReaderSchema(stored["format"], stored["text"], stored["inferred"], features, envelope, key)
