"""Proves settings by decoding a topic's sample with them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from headrace.check.topic import decode_with_extensions
from headrace.config import Config, TopicConfig
from headrace.decode.finder import SchemaFinder, retry_pending
from headrace.decode.format import SchemaSource
from headrace.decode.framing.unframe import unframe
from headrace.decode.glue_registry import GlueRegistry
from headrace.decode.registry import Registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import HeadraceError, Outage, Reason, SchemaError
from headrace.features.batch import Decoded
from headrace.init.entry import Settings
from headrace.messages import Messages

_SCHEMA_REASONS = (Reason.INCOMPATIBLE_SCHEMA, Reason.OTHER_TYPE)


@dataclass(frozen=True)
class Trial:
    settings: Settings
    files: dict[str, str]
    decoded: Decoded | None = None
    """None if the settings give no reader schema."""
    problem: str = ""
    """Why they give none, or else the first fault."""

    @cached_property
    def good(self) -> Messages:
        if self.decoded is None:
            return Messages.of([])
        is_good = ~self.decoded.messages.is_tombstone
        is_good[list(self.decoded.faults)] = False
        return self.decoded.messages[is_good]

    @property
    def is_proof(self) -> bool:
        """A message that only has another schema still shows that the format and framing are right."""
        if self.decoded is None or not self.good:
            return False
        others = sum(fault.reason in _SCHEMA_REASONS for fault in self.decoded.faults.values())
        return len(self.good) + others >= len(self.decoded.faults) - others


class Trials:
    def __init__(self, config: Config, topic: str, sample: Messages, scratch: Path) -> None:
        """Only the services of `config` matter. Schema files are tried out in the folder `scratch`."""
        self.topic, self.sample = topic, sample[~sample.is_tombstone]
        self.has_registry = config.schema_registry is not None
        self._scratch = scratch
        glue = GlueRegistry(config.aws, config.kafka["bootstrap.servers"])
        self.registry = Registry(config.schema_registry, glue)
        self.registry.grace_seconds = 0  # A wrong guess names ids that no registry will ever have.

    def config(self, settings: Settings, files: dict[str, str]) -> TopicConfig:
        for name, text in files.items():
            (self._scratch / name).write_text(text, encoding="utf-8")
        return TopicConfig.model_validate(settings, context={"folder": self._scratch})

    def can_look_up(self, framing: str) -> bool:
        return self.has_registry or framing not in ("confluent", "apicurio")

    def run(self, settings: Settings, files: dict[str, str] | None = None) -> Trial:
        """Raises Outage for the registry that the user has named. Glue and Apicurio's own API are guesses."""
        files = files or {}
        config = self.config(settings, files)
        try:
            decoder = TopicDecoder(self.topic, config, self.registry, may_extend=True)
            decoded = retry_pending(lambda: self._decode(decoder))
        except HeadraceError as error:
            is_guess = any(
                each.framing == "glue" or each.apicurio.id_kind == "global" for each in config.parts
            )
            if isinstance(error, Outage) and not is_guess:
                raise
            return Trial(settings, files, problem=str(error))
        problem = str(next(iter(decoded.faults.values()), ""))
        return Trial(settings, files, decoded if decoder.reader else None, problem)

    def writers(self, trial: Trial) -> dict[SchemaSource, int]:
        """The schemas that the messages name or carry, each with its number of messages."""
        config = self.config(trial.settings, trial.files)
        finder = SchemaFinder(self.topic, config, self.registry)
        unframed, counts = unframe(self.sample, config), dict[SchemaSource, int]()
        for key, index in unframed.keys.items():
            try:
                source = finder.find(key)
            except SchemaError:
                continue
            if isinstance(source, SchemaSource):
                counts[source] = counts.get(source, 0) + int(np.sum(unframed.bodies.plans == index))
        return counts

    def _decode(self, decoder: TopicDecoder) -> Decoded:
        if decoder.reader is None and (reader := decoder.propose(None, self.sample)):
            decoder.adopt(reader)
        return decode_with_extensions(decoder, self.sample)
