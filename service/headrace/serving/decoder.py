"""`message_decoder`, and the function that it returns."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from headrace.config import ConfigSource, load_config
from headrace.errors import ConfigError
from headrace.frameworks.numpy import Arrays, to_numpy
from headrace.readers.batcher import BatchSlices
from headrace.readers.encoding import Encode
from headrace.readers.options import Globs, Selection, as_patterns
from headrace.serving.sources import Decode, Request, Source, Values, open_source
from headrace.text import printable

logger = logging.getLogger(__name__)


def message_decoder(
    config: ConfigSource, topic: str, *, features: Globs | None = None, encode: Encode | None = None
) -> "MessageDecoder":
    """Make a function that turns raw message values into a batch like those of training. It needs no broker.

    It applies the overrides, `features.add` and `encode`. It never drops a row, so `where` and `sample` do
    not apply. Any number of threads may call it at once, and it can be pickled.

    Args:
        config: The path of a config file, or a dict of the same form.
        topic: A topic or a join in that config.
        features: A glob or a list of globs that selects features. The default is all that values can give.
        encode: As for the readers: by feature, a vocabulary or a number of hash buckets.

    Returns:
        A function from a list of `bytes` to `{name: array}`. For a join, it also takes
        `lookups={name: values}`, with the newest message of each row's key, or None. For a bad message it
        raises a HeadraceError that names the index.

    Raises:
        HeadraceError: An argument or the config is wrong, or no schema can be found.
    """
    source, patterns = open_source(load_config(config), topic), as_patterns(features)
    chosen = Selection.from_options(source.features, patterns, None, None).inputs
    missing = [name for name in chosen if name in source.missing]
    if named := next((name for name in missing if name in (patterns or ())), None):
        raise ConfigError(f"features: {named!r} cannot be served, since {source.missing[named]}")
    if shown := [name for name in missing if not source.features[name].is_mask]:
        logger.info("%s: message values cannot give %s", topic, printable(", ".join(shown)))
    names = [glob.escape(name) for name in chosen if name not in missing]
    return MessageDecoder(source, Selection.from_options(source.features, names, None, None, encode))


class MessageDecoder:
    """Each call that overlaps another gets a decoder of its own, which later calls reuse."""

    def __init__(self, source: Source, selection: Selection) -> None:
        self._source, self._selection = source, selection
        self._idle: defaultdict[int, list[Decode]] = defaultdict(list)
        """By process, since a forked one must not use its parent's connections."""
        self([], lookups=dict.fromkeys(source.lookups, ()))  # So that no request waits for the compiler.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._selection)

    def __call__(
        self, values: Iterable[bytes], *, lookups: Mapping[str, Iterable[bytes | None]] | None = None
    ) -> Arrays:
        request = self._request(values, lookups or {})
        idle = self._idle[os.getpid()]
        try:
            decode = idle.pop()
        except IndexError:
            decode = self._source.decoder(self._selection.inputs)
        try:
            batch, indexes = decode(request)
        finally:
            idle.append(decode)
        if not (row_counts := np.bincount(indexes, minlength=len(request.values))).all():
            raise request.error(
                int(row_counts.argmin()), "it holds no row, as a tombstone or an empty list does"
            )
        [arrays] = to_numpy(self._selection, BatchSlices(batch, np.array([0, len(batch)])))
        assert isinstance(arrays, dict)
        return arrays

    def _request(self, values: Any, lookups: Mapping[str, Any]) -> Request:
        request = Request("values", _as_values("values", values), {})
        for name, given in lookups.items():
            if name not in self._source.lookups:
                known = ", ".join(self._source.lookups) or "none"
                raise ConfigError(f"lookups: there is no lookup {name!r}; the config has {known}")
            request.lookups[name] = _as_values(f"lookups[{name!r}]", given)
            if len(request.lookups[name]) != len(request.values):
                raise ConfigError(
                    f"lookups[{name!r}]: give one for each value, with None where there is none"
                )
        return request


def _as_values(argument: str, given: Any) -> Values:
    if isinstance(given, str | bytes | bytearray | memoryview) or not isinstance(given, Iterable):
        raise ConfigError(f"{argument}: expected a list of messages' values. Put a single one in a list")
    values = [bytes(each) if isinstance(each, bytearray | memoryview) else each for each in given]
    for index, value in enumerate(values):
        if not isinstance(value, bytes | None):
            raise ConfigError(f"{argument}[{index}]: expected bytes, not {type(value).__name__}")
    return values
