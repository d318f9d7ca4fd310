"""The keys at the top of the file."""

import re
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from headrace.config.aws import IAM_MECHANISM, PROPERTY_PREFIX, AwsConfig, uses_iam
from headrace.config.join import JoinConfig
from headrace.config.topic import RowSettings, TopicConfig
from headrace.config.values import MIB, ConfigPath, Properties, Seconds, Section, Size, resolve_path
from headrace.errors import ConfigError
from headrace.text import did_you_mean

FileFormat = Literal["tfrecord", "parquet"]
Compression = Literal["none", "gzip", "zlib", "snappy", "zstd"]

# The first is the format's default.
_COMPRESSIONS = {"tfrecord": ("none", "gzip", "zlib"), "parquet": ("snappy", "zstd", "none")}

_TOPIC_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
_TOPIC_GLOB = re.compile(r"(?=.*[*?[])(?:[A-Za-z0-9._*?-]|\[!?[A-Za-z0-9._-]+\]){1,249}")
_STORE_SCHEMES = ("s3", "gs", "az")

# Properties that would break delivery: the one value that is safe, and why.
_OWNED_PROPERTIES = {
    "enable.auto.commit": ("false", "offsets are committed after each shard"),
    "enable.auto.offset.store": ("false", "offsets are committed after each shard"),
    "auto.offset.reset": ("error", "a reset would hide lost records; use the topic's `start`"),
    "isolation.level": ("read_committed", "aborted transactions would become training data"),
    "enable.partition.eof": ("true", "it is how Headrace finds the end of a partition"),
}


class RollConfig(Section):
    size: Size = ByteSize(128 * MIB)
    age_seconds: Seconds = Field(300, alias="age")
    records: PositiveInt | None = None


class OutputConfig(Section):
    path: str = Field(min_length=1)
    options: Properties = Field({}, repr=False)
    format: FileFormat = "tfrecord"
    compression: Compression = Field(None, validate_default=True)
    roll: RollConfig = RollConfig()
    compact: bool = False
    spool_dir: ConfigPath | None = None

    @field_validator("path", mode="before")
    @classmethod
    def _accept_path_objects(cls, path: Any) -> Any:
        return str(path) if isinstance(path, Path) else path

    @field_validator("path")
    @classmethod
    def _resolve_location(cls, path: str, info: ValidationInfo) -> str:
        scheme, is_url, _ = path.partition("://")
        if not is_url:
            return str(resolve_path(Path(path), info))
        if scheme not in _STORE_SCHEMES:
            raise ValueError(f"use a folder, s3://, gs:// or az://, not {scheme}://")
        return path.rstrip("/")

    @field_validator("compression", mode="before")
    @classmethod
    def _suit_format(cls, compression: Any, info: ValidationInfo) -> Any:
        if (format := info.data.get("format")) is None:
            return "none"  # The format's own mistake is reported.
        *others, last = choices = _COMPRESSIONS[format]
        if compression not in (None, *choices):
            raise ValueError(f"{format} shards take {', '.join(others)} or {last}, not {compression!r}")
        return compression or choices[0]

    def dataset_location(self, topic: str) -> str:
        return f"{self.path}/{topic}"


class HttpConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9464


class LogConfig(Section):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"


class Config(Section):
    kafka: Properties = Field(repr=False)
    schema_registry: Properties | None = Field(None, repr=False)
    aws: AwsConfig = AwsConfig()
    output: OutputConfig | None = None
    http: HttpConfig = HttpConfig()
    log: LogConfig = LogConfig()
    shutdown_timeout_seconds: Seconds = Field(20, alias="shutdown_timeout")
    topics: dict[str, TopicConfig] = Field(min_length=1)
    joins: dict[str, JoinConfig] = {}  # noqa: RUF012 - pydantic copies defaults.

    @property
    def topic_names(self) -> list[str]:
        """The keys of `topics` that are not globs."""
        return [name for name in self.topics if _TOPIC_NAME.fullmatch(name)]

    @property
    def topic_globs(self) -> list[str]:
        return [name for name in self.topics if not _TOPIC_NAME.fullmatch(name)]

    def entry_for(self, name: str) -> str | None:
        """The key of `topics` that a topic falls under: its own name, or else the first glob that matches.

        Kafka's own topics start with an underscore, so only a glob that does too can match them.
        """
        if not _TOPIC_NAME.fullmatch(name) or name in self.joins:
            return None
        globs = (glob for glob in self.topic_globs if glob.startswith("_") or not name.startswith("_"))
        return (
            name if name in self.topics else next((each for each in globs if fnmatchcase(name, each)), None)
        )

    def topic(self, name: str) -> TopicConfig:
        if (entry := self.entry_for(name)) is None:
            if name in self.topics:
                raise ConfigError(f"{name!r} is a glob; give the name of one topic that it matches")
            if name in self.joins:
                raise ConfigError(f"{name!r} is a join, which only its shards hold; read it with read_shards")
            hint = did_you_mean(name, self.topic_names) or f"; it has {', '.join(self.topics)}"
            raise ConfigError(f"the config has no topic {name!r}{hint}")
        return self.topics[entry]

    @property
    def join_order(self) -> list[str]:
        """Each join comes after those that it reads."""
        order = TopologicalSorter({name: each.inputs for name, each in self.joins.items()}).static_order()
        return [name for name in order if name in self.joins]

    @property
    def needs_maintenance(self) -> bool:
        has_retain = any(each.retain_seconds for each in (*self.topics.values(), *self.joins.values()))
        return has_retain or self.required_output().compact

    def row_settings(self, name: str) -> RowSettings:
        """Of a topic or a join."""
        return self.joins[name] if name in self.joins else self.topic(name)

    def root_topic(self, name: str) -> str:
        """The topic whose partitions and times a dataset has."""
        return self.root_topic(self.joins[name].rows) if name in self.joins else name

    def required_output(self) -> OutputConfig:
        if self.output is None:
            raise ConfigError("output.path: this key is needed to write shards")
        return self.output

    @field_validator("kafka")
    @classmethod
    def _check_kafka_properties(cls, properties: dict[str, str]) -> dict[str, str]:
        for key, (safe_value, reason) in _OWNED_PROPERTIES.items():
            if properties.get(key, safe_value).lower() != safe_value:
                raise ValueError(f"remove {key}: {reason}")
        if uses_iam(properties) and not properties.get("security.protocol", "").upper().startswith("SASL_"):
            raise ValueError(f"sasl.mechanism {IAM_MECHANISM} needs `security.protocol: SASL_SSL`")
        return _require("bootstrap.servers", properties)

    @field_validator("schema_registry")
    @classmethod
    def _require_url(cls, properties: dict[str, str]) -> dict[str, str]:
        return _require("url", properties)

    @field_validator("topics", mode="before")
    @classmethod
    def _complete_topics(cls, topics: Any, info: ValidationInfo) -> Any:
        topics = topics_by_name(topics)
        if isinstance(topics, dict) and info.data.get("schema_registry") is None:
            return {name: _unframed_if_json(settings) for name, settings in topics.items()}
        return topics

    @model_validator(mode="after")
    def _give_kafka_aws_settings(self) -> Self:
        if misplaced := sorted(key for key in self.kafka if key.startswith(PROPERTY_PREFIX)):
            raise ValueError(f"kafka: {misplaced[0]!r} is no Kafka property; AWS's settings go under `aws`")
        if uses_iam(self.kafka):
            self.kafka.update(self.aws.as_properties())
        return self

    @model_validator(mode="after")
    def _check_topics(self) -> Self:
        for name, topic in self.topics.items():
            if not _TOPIC_NAME.fullmatch(name) and not _TOPIC_GLOB.fullmatch(name):
                raise ValueError(
                    f"topics: {name!r} is not a Kafka topic name (letters, digits, . _ and -), "
                    "nor a glob of one (with *, ? or [...])"
                )
            for each in topic.parts:
                if each.uses_registry and each.framing != "glue" and self.schema_registry is None:
                    place, what = (name, "messages") if each is topic else (f"{name}.key", "keys")
                    raise ValueError(
                        f"topics.{place}: framing {each.framing} needs schema_registry.url; "
                        f"if the {what} have no registry prefix, set `framing`"
                    )
        return self

    @model_validator(mode="after")
    def _check_joins(self) -> Self:
        for name, join in self.joins.items():
            if not _TOPIC_NAME.fullmatch(name) or name.startswith("_"):
                raise ValueError(f"joins: name {name!r} with letters, digits, . _ and -, and no _ in front")
            if name.lower() in map(str.lower, self.topics):
                raise ValueError(f"joins.{name}: a topic has this name, and they would share a folder")
            for source in join.inputs:
                self._check_join_input(name, source)
            for table in (each for each in join.lookups if self.row_settings(each).retain_seconds):
                place = f"joins.{table}" if table in self.joins else f"topics.{self.entry_for(table)}"
                raise ValueError(
                    f"{place}.retain: joins.{name} looks rows up in {table!r}, and a key's only row may be "
                    "of any age. Do not set `retain` on that dataset"
                )
        try:
            self.join_order  # noqa: B018 - it is worked out to find a cycle.
        except CycleError as cycle:
            raise ValueError(f"joins: they form a cycle: {' reads '.join(cycle.args[1][::-1])}") from None
        return self

    def _check_join_input(self, join: str, source: str) -> None:
        if source in self.joins:
            return
        if (entry := self.entry_for(source)) is None:
            hint = did_you_mean(source, [*self.topic_names, *self.joins]) or "; add it to `topics`"
            raise ValueError(f"joins.{join}: the config has no topic or join {source!r}{hint}")
        topic = self.topics[entry]
        if topic.time is None and "timestamp" not in topic.features.metadata:
            raise ValueError(
                f"joins.{join}: the rows of {source!r} have no stored time. Set topics.{entry}.time or, for "
                "a new dataset, `features: {metadata: [timestamp]}`"
            )


def topics_by_name(topics: Any) -> Any:
    is_names = isinstance(topics, list) and all(isinstance(name, str) for name in topics)
    return dict.fromkeys(topics) if is_names else topics


def _unframed_if_json(settings: Any) -> Any:
    """With no registry, the default framing of JSON values and keys is none."""
    if not isinstance(settings, dict):
        return settings
    if "key" in settings and settings.get("framing") != "glue" and settings.get("format") != "json":
        settings = settings | {"key": _unframed_if_json(settings["key"])}
    return {"framing": "none"} | settings if settings.get("format") == "json" else settings


def _require(key: str, properties: dict[str, str]) -> dict[str, str]:
    if not properties.get(key):
        misspelt = next((given for given in properties if did_you_mean(given, [key])), key)
        raise ValueError(
            f"{key} is missing" + (f"; is {misspelt!r} meant for it?" if misspelt != key else "")
        )
    return properties
