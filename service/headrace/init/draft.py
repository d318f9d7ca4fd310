"""Samples the topics, drafts their config, and saves it without overwriting anything."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from headrace.check.findings import Finding, TopicSample
from headrace.check.topic import TopicCheck
from headrace.config import TopicConfig
from headrace.config.load import config_from, variable_names
from headrace.decode.registry import Registry
from headrace.errors import ConfigError, HeadraceError
from headrace.ingest.sample import inference_sample
from headrace.init.config_text import config_text, inline
from headrace.init.detect import detect
from headrace.init.entry import Entry, Hint, Note, Settings
from headrace.init.trial import Trials
from headrace.kafka.clients import check_properties
from headrace.kafka.cluster import Cluster
from headrace.kafka.errors import NoSuchTopic
from headrace.text import did_you_mean

CREDENTIALS_VARIABLE = "HEADRACE_SCHEMA_REGISTRY__BASIC_AUTH_USER_INFO"

_BROKER_TIMEOUT_SECONDS = 5
_MOST_STEM_CHARS = 200  # A topic's name may have 249, and a file's 255.
_DIGEST_CHARS = 8
_NEEDS_NO_SERVICE = {"format": "example"}
_PER_TOPIC = ("schema", "key", "message_type", "other_types")
_OVERRIDES = {"--broker": ("kafka", "bootstrap.servers"), "--registry": ("schema_registry", "url")}


Report = Finding | TopicSample | Hint


class Draft:
    """Iterate `examine` to its end, then call `save`."""

    def __init__(self, topics: Sequence[str], broker: str, registry_url: str | None, path: Path) -> None:
        _check_is_free(path)
        if "@" in broker:
            raise ConfigError("--broker takes host:port. Give credentials in HEADRACE_KAFKA__* variables")
        self._path, self._wanted = path, list(dict.fromkeys(topics))
        self._services: dict[str, Settings] = {"kafka": {"bootstrap.servers": broker}}
        if registry_url is not None:
            self._services["schema_registry"] = {"url": registry_url}
        self._services["output"] = {"path": "dataset"}
        # As `run` will read it, with the environment's overrides.
        entries = dict.fromkeys(self._wanted, _NEEDS_NO_SERVICE)
        self._config = config_from(self._services | {"topics": entries}, "init", path.parent, fixed="topics")
        self._entries: dict[str, Entry] = {}

    @property
    def lacks_credentials(self) -> bool:
        """Whether the registry's URL has had credentials, which `run` will not find."""
        url = self._services.get("schema_registry", {}).get("url", "")
        return url != _without_secrets(url) and "--registry" not in self._overridden_flags()

    def examine(self) -> Iterator[Report]:
        """Raises if a service does not answer, or a topic does not exist."""
        for flag in self._overridden_flags():
            yield Finding("warning", "config", f"the environment overrides {flag}, here and in `run`")
        check_properties(self._config.kafka)
        Registry(self._config.schema_registry).ping()
        with (
            Cluster(self._config.kafka, timeout_seconds=_BROKER_TIMEOUT_SECONDS) as cluster,
            tempfile.TemporaryDirectory() as scratch,
        ):
            for wanted, names in self._matches(cluster).items():
                found = {}
                for name in names:
                    found[name], reports = self._examine(name, cluster, Path(scratch))
                    yield from reports
                if wanted not in found and (common := _glob_entry(list(found.values()))):
                    found = _under_glob(wanted, common, found)
                elif wanted not in found:
                    yield Hint(wanted, "No settings suit all its topics, so the config names each of them.")
                self._entries |= found

    def save(self) -> list[Path]:
        """Create the schema files and then the config, or else none of them."""
        services = dict(self._services)
        if "schema_registry" in services:
            services["schema_registry"] = {"url": _without_secrets(services["schema_registry"]["url"])}
        variables = variable_names("kafka", "schema_registry", "aws")
        variables += [CREDENTIALS_VARIABLE] * self.lacks_credentials
        files = {
            self._path.parent / name: text
            for each in self._entries.values()
            for name, text in each.files.items()
        }
        files[self._path] = config_text(services, self._entries, variables)
        _create_all(files)
        return list(files)

    def _overridden_flags(self) -> list[str]:
        return [
            flag
            for flag, (section, key) in _OVERRIDES.items()
            if section in self._services
            and self._services[section][key] != getattr(self._config, section)[key]
        ]

    def _matches(self, cluster: Cluster) -> dict[str, list[str]]:
        """The topics of each argument. A missing one is an error before any is sampled."""
        listed = sorted(cluster.topic_names()) if self._config.topic_globs else []
        matches = {}
        for wanted in self._wanted:
            if wanted in self._config.topic_names:
                matches[wanted] = [cluster.topic(wanted).name]
            elif names := [name for name in listed if self._config.entry_for(name) == wanted]:
                matches[wanted] = names
            else:
                raise NoSuchTopic(
                    f"{wanted!r} matches no topic, apart from any that another argument takes"
                    f"{did_you_mean(wanted, listed)}"
                )
        return matches

    def _examine(self, name: str, cluster: Cluster, scratch: Path) -> tuple[Entry, list[Report]]:
        watermarks = cluster.watermarks(name, cluster.topic(name).partitions)
        sample = inference_sample(self._config.kafka, name, TopicConfig(), watermarks)
        trials = Trials(self._config, name, sample, scratch)
        entry = detect(trials, self._free_name)
        described = ", ".join(f"{key}: {inline(value)}" for key, value in entry.settings.items())
        is_proved = entry.is_ready and not entry.is_guess
        reports: list[Report] = [Finding("ok", name, described)] if is_proved else []
        notes = list(entry.notes)
        if entry.is_ready:
            config = self._config.model_copy(
                update={"topics": {name: trials.config(entry.settings, entry.files)}}
            )
            for report in TopicCheck(config, name, cluster, trials.registry, config.output):
                reports.append(report)
                if isinstance(report, Finding) and report.status == "failed":
                    entry.notes.append(Note(f"`run` would stop: {report.text}", is_needed=True))
        return entry, reports + [_report(name, note) for note in notes]

    def _free_name(self, topic: str, suffix: str) -> str:
        if len(topic) > _MOST_STEM_CHARS:
            topic = f"{topic[:_MOST_STEM_CHARS]}-{hashlib.sha256(topic.encode()).hexdigest()[:_DIGEST_CHARS]}"
        # No topic's name has a plus sign, so a numbered name is never that of another topic's file.
        names = (f"{topic}{f'+{number}' if number else ''}{suffix}" for number in count())
        return next(
            name
            for name in names
            if name != self._path.name and not os.path.lexists(self._path.parent / name)
        )


def _report(topic: str, note: Note) -> Report:
    settings = "".join(f" `{key}: {inline(value)}`" for key, value in (note.settings or {}).items())
    return (
        Finding("failed", topic, note.text + settings)
        if note.is_needed
        else Hint(topic, note.text + settings)
    )


def _glob_entry(entries: list[Entry]) -> Entry | None:
    """Settings for all that a glob matches now or later, if the topics that have messages agree on them."""
    proved = [each for each in entries if not each.is_guess] or entries
    shared = [
        {key: value for key, value in each.settings.items() if key not in _PER_TOPIC} for each in proved
    ]
    # Rows in an envelope are not inferred, so a later topic would lack its schema.
    needs_schema = any({"envelope", "schema"} <= each.settings.keys() for each in proved)
    if needs_schema or not all(each.is_ready for each in proved) or any(each != shared[0] for each in shared):
        return None
    keys = [each.settings.get("key") for each in proved]
    has_one_key = keys[0] and "schema" not in keys[0] and all(each == keys[0] for each in keys)
    return Entry(shared[0] | ({"key": keys[0]} if has_one_key else {}))


def _under_glob(glob: str, common: Entry, found: dict[str, Entry]) -> dict[str, Entry]:
    """The glob, and each of its topics that needs more."""
    own = {
        name: each for name, each in found.items() if each.settings != common.settings and not each.is_guess
    }
    text = "For every topic that it matches, now or later, unless that has an entry of its own."
    guesses = [each.notes[0] for each in found.values() if each.is_guess]
    notes = [Note(text), *(guesses[:1] if len(guesses) == len(found) else [])]
    return {glob: replace(common, notes=notes)} | own


def _without_secrets(urls: str) -> str:
    """The client takes several, with commas between."""
    parts = re.split(r",\s*(?=https?://)", urls)
    return ",".join(re.sub(r"^(\w+://)?(?:.*@)?([^?#]*).*", r"\1\2", each, flags=re.DOTALL) for each in parts)


def _check_is_free(path: Path) -> None:
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and `init` overwrites nothing. Move it, or give another --output")
    if not path.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {path.parent}")


def _create_all(files: dict[Path, str]) -> None:
    created: list[Path] = []
    try:
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                created.append(path)
                file.write(text)
        created.clear()
    except OSError as error:
        raise HeadraceError(f"cannot write {path}: {error.strerror}. No file was kept") from None
    finally:
        for path in created:
            with suppress(OSError):
                path.unlink()
