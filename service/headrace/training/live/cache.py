"""A folder of decoded ranges. An entry is filled under a private name, and exists only once it is whole.

<key>/batches.*      what tf.data.Dataset.cache wrote
<key>/entry.json     the topic, the sizes of those files, and what the pass left out
<key>-<n>/           an entry that lacks n messages whose schemas the registry did not know
<key>.schema.json    a reader schema that had to be taken from a message
*.filling/           an entry in the making. The system's lock on its `in-use` file ends with its process
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headrace.config import Config
from headrace.errors import ConfigError, Reason
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.training import versioned
from headrace.training.checkpoint import sync
from headrace.training.live.extent import Extent
from headrace.training.live.skips import bad_kind, report_skips
from headrace.training.live.source import Source

VERSION = 1
"""Part of every key. Raise it when the packing, or what a message decodes to by default, changes."""

_KEY_CHARACTERS = 32
_PREFIX, _ENTRY, _IN_USE, _FILLING = "batches", "entry.json", "in-use", ".filling"
_ENTRY_KIND, _SCHEMA_KIND = "cache entry", "cached schema"


class CacheFolder:
    def __init__(self, folder: str | os.PathLike[str], config: Config, extent: Extent) -> None:
        if not isinstance(folder, str | os.PathLike) or not folder or "://" in str(folder):
            raise ConfigError(f'cache: expected "memory" or a local folder, not {folder!r}')
        self._folder, self._topic = Path(folder).expanduser().absolute(), extent.topic.name
        self._range_facts = _range_facts(config, extent)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cache: cannot make the folder {self._folder}: {error.strerror}") from None

    def schema(self, find: Callable[[], ReaderSchema]) -> ReaderSchema:
        """Remembered, because finding it again would fetch messages."""
        path = self._folder / f"{self._key()}.schema.json"
        if not path.exists():
            draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
            draft.write_text(versioned.dump(_SCHEMA_KIND, VERSION, _schema_facts(find())))
            sync(draft)
            draft.replace(path)
        with versioned.parsed(_SCHEMA_KIND, VERSION, path.read_bytes(), str(path)) as stored:
            features = FeatureSet.from_json(stored["features"])
            return ReaderSchema(stored["format"], stored["text"], stored["inferred"], features)

    def prefix(self, source: Source, fill: Callable[[str], dict[str, int]]) -> str:
        """Where the source's whole cache is. `fill` writes one at a prefix, and returns what it skipped."""
        plan = source.plan
        batches = [plan.batch_size, [each.name for each in plan.packer.features], plan.label_mask, plan.split]
        entry = self._folder / self._key(_schema_facts(source.reader), batches)
        self._sweep()
        if (skipped := _open(entry)) is not None:
            report_skips(self._topic, skipped)
        else:
            with self._private_folder() as private:
                skipped = fill(str(private / _PREFIX))
                facts = {"topic": self._topic, "sizes": _sizes(private), "skipped": skipped}
                (private / _ENTRY).write_text(versioned.dump(_ENTRY_KIND, VERSION, facts))
                if plan.config.schema_registry and (unknown := skipped.get(bad_kind(Reason.UNKNOWN_SCHEMA))):
                    # The registry may yet learn them, so no run looks here. Runs that skip as many share it.
                    entry = entry.with_name(f"{entry.name}-{unknown}")
                    _open(entry)  # Removes one that is damaged.
                _publish(private, entry)
        return str(entry / _PREFIX)

    def _key(self, *more_facts: Any) -> str:
        facts = json.dumps([VERSION, self._range_facts, *more_facts], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:_KEY_CHARACTERS]

    @contextmanager
    def _private_folder(self) -> Iterator[Path]:
        private = self._folder / f"{uuid.uuid4().hex}{_FILLING}"
        private.mkdir()
        try:
            with (private / "unlocked").open("w") as claim:
                fcntl.flock(claim, fcntl.LOCK_EX)
                Path(claim.name).rename(private / _IN_USE)  # Only now can a sweep see it.
                yield private
        finally:
            shutil.rmtree(private, ignore_errors=True)

    def _sweep(self) -> None:
        """Remove what killed runs left."""
        for path in self._folder.glob(f"*{_FILLING}/{_IN_USE}"):
            with suppress(OSError), path.open("r+") as claim:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)


def _open(entry: Path) -> dict[str, int] | None:
    """What a whole entry's pass skipped. One that has lost a file, to a cleaner of old files, is removed."""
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
    return {path.name: path.stat().st_size for path in entry.glob(f"{_PREFIX}.*")}


def _publish(private: Path, entry: Path) -> None:
    sync(*private.iterdir(), private)
    try:
        private.rename(entry)
    except OSError:
        if not entry.exists():  # Otherwise another process got there first, with the same batches.
            raise
    (entry / _IN_USE).unlink(missing_ok=True)


def _range_facts(config: Config, extent: Extent) -> list[Any]:
    settings = config.topic(extent.topic.name)
    cluster = extent.topic.id or config.kafka["bootstrap.servers"]
    schema_files = [
        hashlib.sha256(file.read_bytes()).hexdigest()
        for path in settings.schema_paths
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.is_file()
    ]
    return [
        cluster,
        extent.position(extent.starts).to_json(),
        extent.stops,
        # Without the defaults, a release that adds a setting keeps its keys.
        settings.model_dump(mode="json", exclude={"schema_paths", "start", "folders"}, exclude_defaults=True),
        schema_files,
        *_registry_addresses(config),
    ]


def _registry_addresses(config: Config) -> list[str]:
    """Another registry may give the same id to another schema. Credentials change nothing."""
    urls = config.schema_registry["url"].split(",") if config.schema_registry else []
    return sorted(re.sub(r"(?<=//).*@", "", url.strip()).rstrip("/") for url in urls)


def _schema_facts(reader: ReaderSchema) -> dict[str, Any]:
    return {**vars(reader), "features": reader.features.to_json()}
