"""Decodes as the service does under `evolve`, with no broker and no dataset."""

from dataclasses import replace

from headrace.config import TopicConfig
from headrace.decode.registry import Registry
from headrace.decode.topic import SchemaOutgrown, TopicDecoder
from headrace.features.batch import Layout
from headrace.features.defaults import FeatureHistory, Upgrade
from headrace.features.evolve import extend
from tests.decode.support import messages


def upgraded(batch, versions):
    """As a shard of its features reads under the last of the versions."""
    upgrade = Upgrade(batch.features, versions[-1], FeatureHistory(versions))
    return upgrade(batch.select(Layout(upgrade.needed)))


class Evolving:
    """`rows` are those that would have been stored, as the last of the `versions` reads them."""

    def __init__(self, values, registry=None, pinned=None, **config):
        settings, rest = TopicConfig(**{"evolve": True, **config}), messages(*values)
        self.decoder = TopicDecoder(
            "events", settings, registry and Registry(registry.properties), may_extend=True
        )
        self.versions, self.faults, self._batches = [], {}, []
        self._adopt(self.decoder.propose(pinned, rest))
        while len(rest):
            try:
                decoded = self.decoder.decode(rest)
            except SchemaOutgrown as outgrown:
                self._adopt(outgrown.proposed)
                continue
            self.faults |= {len(values) - len(rest) + index: fault for index, fault in decoded.faults.items()}
            self._batches.append(decoded.batch)
            rest = rest[len(decoded.messages) :]

    @property
    def rows(self):
        features = [version.features for version in self.versions]
        return [row for batch in self._batches for row in upgraded(batch, features).rows()]

    def _adopt(self, reader):
        if self.versions:
            reader = replace(
                reader, features=extend(self.versions[-1].features, reader.features, evolves=True)
            )
        self.versions.append(reader)
        self.decoder.adopt(reader)
