"""The schema registries of one config: one with Confluent's API, Glue's, or both."""

from headrace.config import Config, Properties, TopicConfig
from headrace.decode.confluent_registry import ConfluentRegistry
from headrace.decode.glue_registry import GlueRegistry


class Registry:
    """A topic's framing says which of the two it uses. The config makes sure that it is there."""

    grace_seconds: float = 10
    """How long a registry may go on saying that it lacks a schema that it has given an id."""

    def __init__(self, properties: Properties | None, glue: GlueRegistry | None = None) -> None:
        self._confluent, self._glue = ConfluentRegistry(properties) if properties else None, glue

    @property
    def confluent(self) -> ConfluentRegistry:
        assert self._confluent is not None
        return self._confluent

    @property
    def glue(self) -> GlueRegistry:
        assert self._glue is not None
        return self._glue

    def ping(self) -> None:
        """Raise unless each one answers and knows the credentials."""
        if self._confluent:
            self._confluent.ping()
        if self._glue:
            self._glue.ping()


def open_registry(config: Config) -> Registry | None:
    """None if the config has no registry. It makes no request."""
    uses_glue = any(each.framing == "glue" for topic in config.topics.values() for each in topic.parts)
    glue = GlueRegistry(config.aws, config.kafka["bootstrap.servers"]) if uses_glue else None
    return Registry(config.schema_registry, glue) if config.schema_registry or glue else None


def subject_of(topic: str, config: TopicConfig) -> str:
    """Glue's serializers name a schema after its topic. That name cannot serve for keys as well."""
    is_named_as_topic = config.framing == "glue" and config.part == "value"
    return config.subject or (topic if is_named_as_topic else f"{topic}-{config.part}")
