"""Decodes the values of a topic or of a join with the service's own decoder and row steps, and no broker."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from headrace.config import Config
from headrace.decode.registry import open_registry
from headrace.decode.topic import TopicDecoder
from headrace.errors import ConfigError, Fault, HeadraceError
from headrace.features.batch import Batch, Layout
from headrace.features.feature import FeatureSet, ReaderSchema
from headrace.features.gather import gather, join_columns, null_rows
from headrace.features.select import WEIGHT, is_from_kafka
from headrace.joins.schema import NO_MATCH, JoinSchema, Matches
from headrace.kafka.cluster import TopicMetadata
from headrace.kernels.jit import Ints
from headrace.messages import NO_TIMESTAMP, Messages
from headrace.readers.live.handover import dataset_schema

Values = list[bytes | None]

_FROM_KAFKA = "it needs the message's key, headers or metadata"
_FROM_SAMPLE = "it belongs to the sample"
_FROM_LABEL = "it comes with the label"

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    argument: str
    """What the caller knows the values as."""
    values: Values
    lookups: dict[str, Values]

    def error(self, index: int, problem: Fault | str) -> HeadraceError:
        return HeadraceError(f"{self.argument}[{index}] is a bad message: {problem}")


Decode = Callable[[Request], tuple[Batch, Ints]]
"""For one thread at a time. It also gives the index of each row's value, and a value of None has no row."""


class Source(Protocol):
    """It can be pickled."""

    features: FeatureSet
    """As training sees them."""
    missing: Mapping[str, str]
    """Those that values cannot give, each with the reason."""
    lookups: Sequence[str]

    def decoder(self, names: Collection[str]) -> Decode:
        """Its batches have at least these features. Those that are `missing` hold nothing of use."""


def open_source(config: Config, name: str) -> Source:
    return _Join(config, name) if name in config.joins else _Topic(config, name)


class _Topic:
    lookups: Sequence[str] = ()

    def __init__(self, config: Config, name: str) -> None:
        self._config, self._name = config, name
        decoder = self._new_decoder()
        self._schema = _reader_schema(config, decoder)
        self.features, inputs = self._schema.features, decoder.bound_steps(self._schema).inputs
        from_kafka = [each.name for each in (*self.features, *inputs) if is_from_kafka(each)]
        derived = decoder.steps.derived_from(from_kafka, self.features)
        self.missing: Mapping[str, str] = {
            each.name: _FROM_SAMPLE if each == WEIGHT else _FROM_KAFKA
            for each in self.features
            if each == WEIGHT or is_from_kafka(each) or each.name in derived
        }

    def decoder(self, names: Collection[str]) -> Decode:
        served = self.features.subset(name for name in names if name not in self.missing)
        decoder = self._new_decoder()
        decoder.adopt(replace(self._schema, features=served))
        complete = _completer(self.features.subset(names), served)

        def decode(request: Request) -> tuple[Batch, Ints]:
            batch, indexes = _decode_all(decoder, request)
            return complete(batch), indexes

        return decode

    def _new_decoder(self) -> TopicDecoder:
        if registry := open_registry(self._config):
            registry.grace_seconds = 0  # A request must not wait for a schema that may never come.
        return TopicDecoder(self._name, self._config.topic(self._name), registry, for_serving=True)


class _Join:
    def __init__(self, config: Config, name: str) -> None:
        self._config, self._name, self._join = config, name, config.joins[name]
        self._inputs = {each: open_source(config, each) for each in self._join.inputs}
        rows, schema = self._inputs[self._join.rows], self._schema(None)
        self.features = schema.features
        unlabelled = [self._inputs[each] for each in (self._join.rows, *self._join.lookups)]
        self.lookups: Sequence[str] = list(
            dict.fromkeys([*self._join.lookups, *(name for each in unlabelled for name in each.lookups)])
        )
        reasons = dict(rows.missing)
        for other in self._join.lookups:
            reasons |= {f"{other}.{name}": why for name, why in self._inputs[other].missing.items()}
            reasons |= {f"{other}.{name}-present": why for name, why in self._inputs[other].missing.items()}
        for other in self._join.labels:
            reasons |= dict.fromkeys(schema.given_by(other), _FROM_LABEL)
        missing = {WEIGHT.name: _FROM_SAMPLE}
        for why in set(reasons.values()):
            missing |= dict.fromkeys(
                schema.derived_from(name for name in reasons if reasons[name] == why), why
            )
        self.missing: Mapping[str, str] = missing
        self._from_lookups = {each: schema.derived_from(schema.given_by(each)) for each in self._join.lookups}

    def decoder(self, names: Collection[str]) -> Decode:
        served = [name for name in names if name not in self.missing]
        schema = self._schema(served)
        rows_of = self._inputs[self._join.rows].decoder(schema.from_rows.names)
        others = {
            name: self._inputs[name].decoder(schema.from_others[name].names)
            for name, given in self._from_lookups.items()
            if not given.isdisjoint(served)
        }
        layouts = {name: Layout(features) for name, features in schema.from_others.items()}
        complete = _completer(self.features.subset(names), schema.features)

        def decode(request: Request) -> tuple[Batch, Ints]:
            rows, indexes = rows_of(request)
            matches = {
                name: schema.prepared(
                    name, _matches(name, others.get(name), layouts[name], request).of(indexes)
                )
                for name in self._join.others
            }
            joined = schema.join(
                schema.as_messages(rows, 0, indexes, np.full(len(rows), NO_TIMESTAMP)), matches
            )
            for row, fault in joined.faults.items():
                raise request.error(int(indexes[row]), fault)
            return complete(joined.batch), indexes

        return decode

    def _schema(self, served: Collection[str] | None) -> JoinSchema:
        inputs = {name: each.features for name, each in self._inputs.items()}
        return JoinSchema(self._name, self._config, inputs, served=served)


def _reader_schema(config: Config, decoder: TopicDecoder) -> ReaderSchema:
    """The one that a live reader would choose, short of looking at messages."""
    topic = decoder.topic
    try:
        pinned = dataset_schema(config, TopicMetadata(topic, None, ()), None)
    except HeadraceError as error:
        if (schema := decoder.propose(None)) is None:
            raise
        logger.warning("%s: this decoder does not use its dataset's schema: %s", topic, error)
        return schema
    if (schema := decoder.propose(pinned.reader if pinned else None)) is None:
        keys = "`schema` and `key.schema`" if decoder.config.for_keys() else "`schema`"
        raise ConfigError(
            f"{topic}: there is no dataset or registered schema to take features from. Set {keys}, or give "
            "the config the `output` that the training data was written to"
        )
    return schema


def _completer(wanted: FeatureSet, served: FeatureSet) -> Callable[[Batch], Batch]:
    """Adds nulls for the features that cannot be served, which an outer join may have a place for."""
    if not (lacking := [name for name in wanted.names if name not in served]):
        return lambda batch: batch
    layout, nulls = Layout(wanted), Layout(FeatureSet(wanted[name] for name in lacking))
    return lambda batch: join_columns(layout, [batch, null_rows(nulls, len(batch))])


def _decode_all(decoder: TopicDecoder, request: Request) -> tuple[Batch, Ints]:
    messages, done = Messages.of(request.values), 0
    parts: list[tuple[Batch, Ints]] = []
    while not parts or done < len(messages):
        decoded = decoder.decode(messages[done:])
        for index, fault in decoded.faults.items():
            raise request.error(done + index, fault)
        parts.append((decoded.batch, decoded.row_messages + done))
        done += len(decoded.messages)
    if len(parts) == 1:
        return parts[0]
    batch = gather([(each, np.arange(len(each))) for each, _ in parts])
    return batch, np.concatenate([indexes for _, indexes in parts])


def _matches(name: str, decode: Decode | None, layout: Layout, request: Request) -> Matches:
    """For each of the request's values. With no `decode`, no feature that is wanted depends on it."""
    rows, batch = np.full(len(request.values), NO_MATCH), Batch.blank(layout)
    if decode is not None:
        if name not in request.lookups:
            raise ConfigError(
                f"lookups: the features need {name}. Pass lookups={{{name!r}: [...]}}, with the newest "
                "message of each row's key, or None where there is none"
            )
        decoded, indexes = decode(Request(f"lookups[{name!r}]", request.lookups[name], request.lookups))
        batch, rows[indexes] = join_columns(layout, [decoded]), np.arange(len(decoded))
    return Matches(batch, rows, np.zeros_like(rows))
