"""What a sample of messages suggests is wrong with a topic's settings."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.decode.envelope.advice import envelope_warnings
from headrace.decode.topic import TopicDecoder
from headrace.features.feature import DType, Feature, FeatureSet, ReaderSchema
from headrace.features.select import ADDED_PREFIX, WEIGHT, is_from_steps
from headrace.messages import Messages
from headrace.text import printable

_MOST_SAMPLES = 200
_VISIBLE_SHARE_OF_RANGE = 1e-4
_VISIBLE_ERROR = 1e-3
_LARGEST_EXACT_DOUBLE = 2**53


def sample_warnings(decoder: TopicDecoder, messages: Messages) -> list[str]:
    reader = decoder.reader
    if reader is None:
        return []
    sample = messages[:_MOST_SAMPLES]
    return [
        *envelope_warnings(decoder.config, reader.features, sample),
        *left_out_warnings(decoder, reader),
        *(
            f"`features` names {printable(name)}, which no message has had yet"
            for name in decoder.unmatched(reader)
        ),
        *_number_warnings(decoder, sample),
        *_name_warnings(reader.features),
    ]


def left_out_warnings(decoder: TopicDecoder, reader: ReaderSchema) -> Iterator[str]:
    if names := decoder.left_out(reader):
        yield (
            f"these features are left out: {printable(', '.join(names))}. "
            "To get them, set `evolve: true`, or name them in features.include"
        )


def _number_warnings(decoder: TopicDecoder, messages: Messages) -> Iterator[str]:
    """Decode again with no narrowing, and see what narrowing does. An override is taken as meant."""
    assert decoder.reader is not None
    features, overrides = decoder.reader.features, decoder.config.features.overrides
    typed = {name for name, each in overrides.items() if each.dtype}
    unsigned = {feature.source for feature in features if feature.unsigned}
    narrowed = {
        feature.name
        for feature in features
        if feature.dtype == DType.FLOAT32
        and feature != WEIGHT
        and typed.isdisjoint([_setting_name(feature), *(feature.lookup.aliases if feature.lookup else ())])
    }
    wide = FeatureSet(
        replace(each, dtype=DType.FLOAT64) if each.name in narrowed else each for each in features
    )
    batch = decoder.batch_decoder(replace(decoder.reader, features=wide)).decode(messages).batch
    for feature in wide:
        if feature.source in unsigned and (batch.cells(feature.name) < 0).any():
            yield (
                f"{feature.name} is a uint64, and its values from 2^63 up are stored as negative numbers. "
                f"They keep their bits, which suits an id. For a quantity, set `features: {{overrides: "
                f"{{{feature.source}: {{dtype: float64}}}}}}`"
            )
        if feature.name in narrowed:
            is_json = decoder.config.format == "json" and not is_from_steps(feature)
            values = batch.cells(feature.name)[~batch.nulls(feature)]
            yield from _rounding_warnings(feature, values, is_json=is_json)


def _setting_name(feature: Feature) -> str:
    return feature.source.removeprefix(ADDED_PREFIX)


def _rounding_warnings(feature: Feature, values: NDArray[Any], is_json: bool) -> Iterator[str]:
    """JSON gives an id the type of any other number, so whole numbers that are rounded get a warning too."""
    whole = values[np.isfinite(values)] if is_json and (values == np.trunc(values)).all() else values[:0]
    if (np.abs(whole) > _LARGEST_EXACT_DOUBLE).any():
        yield (
            f"{feature.name} has whole numbers that no float holds exactly. If it is an id, keep its digits "
            'as text: give it `{"x-headrace-type": "json"}` in a `schema`, which `headrace init` writes'
        )
    elif error := visible_error(values) or float(np.abs(whole.astype(np.float32) - whole).max(initial=0)):
        yield (
            f"float32 moves {feature.name} by up to {error:.3g}. To keep it exact, set "
            f"`features: {{overrides: {{{_setting_name(feature)}: {{dtype: float64}}}}}}`, "
            "or `doubles: float64`"
        )


def visible_error(values: NDArray[Any]) -> float:
    """The largest rounding error, if it is large beside the differences between the values."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0
    with np.errstate(over="ignore"):
        error, spread = float(np.abs(values.astype(np.float32) - values).max()), float(np.ptp(values))
    return error if error > (spread * _VISIBLE_SHARE_OF_RANGE or _VISIBLE_ERROR) else 0


def _name_warnings(features: FeatureSet) -> Iterator[str]:
    exported: dict[str, str] = {}
    for name in features.names:
        twin = exported.setdefault(re.sub(r"\W", "_", name).lower(), name)
        if "/" in name:
            yield f"a Keras input cannot be called {name}, because of the /. Give it a `name` override"
        elif not name[0].isalpha():
            yield f"a Keras model with the input {name} cannot be exported. Give it a `name` override"
        elif twin != name:
            yield f"a Keras model with both {twin} and {name} cannot be exported. Give one a `name` override"
