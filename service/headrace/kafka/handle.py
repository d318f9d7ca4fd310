"""Opens and closes a consumer's handle in librdkafka, and passes its callbacks on to Python."""

import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException

from headrace.features.row_time import MS_PER_SECOND
from headrace.kafka.librdkafka import CALLBACK_TYPES, library, text_of

_CONSUMER = 1
_WITHOUT_LEAVING_THE_GROUP = 0x8
_REASON_BYTES = 512

_SOFTWARE: dict[str, str] = {
    "client.software.name": "confluent-kafka-python",
    "client.software.version": str(confluent_kafka.version()),
}
# Plug-ins define properties of their own, and `debug` covers their loading.
_SET_FIRST = ("debug", "plugin.library.paths")
_LOG_LEVELS = (
    *[logging.CRITICAL] * 3,
    logging.ERROR,
    logging.WARNING,
    logging.INFO,
    logging.INFO,
    logging.DEBUG,
)
"""By syslog's level."""


class Handle:
    """It takes the properties that confluent-kafka's Consumer does, with these of its Python objects:

    `logger`, `error_cb`, `stats_cb` and `oauth_cb`. All but the last are called while the consumer is polled.
    """

    def __init__(self, properties: Mapping[str, Any], on_rebalance: Callable[[int, Any], None]) -> None:
        self._address = self.queue = None
        self._lock, self._process = threading.RLock(), os.getpid()
        self._failure: BaseException | None = None
        texts = {
            name: str(value) for name, value in properties.items() if isinstance(value, str | int | float)
        }
        self._objects = {name: value for name, value in properties.items() if name not in texts}
        self._token_source = self._objects.get("oauth_cb") or _aws_token_source(texts)
        handlers: dict[str, Callable[..., None]] = {
            "error": self._on_error,
            "log": self._on_log,
            "rebalance": lambda _, code, partitions, __: on_rebalance(code, partitions),
            "offset_commit": lambda *_: None,  # Without one, librdkafka logs each refused commit.
        }
        if on_statistics := self._objects.get("stats_cb"):
            handlers["stats"] = lambda _, text, *__: on_statistics(text_of(text))
        if self._token_source:
            handlers["oauthbearer_token_refresh"] = self._refresh_token
        self._callbacks = {name: CALLBACK_TYPES[name](self._guarded(each)) for name, each in handlers.items()}
        self._open(_SOFTWARE | texts | {"log.queue": "true"})

    def __del__(self) -> None:
        """A forked process has none of the threads that this would wait for."""
        if self._address and not sys.is_finalizing() and os.getpid() == self._process:
            self._destroy(_WITHOUT_LEAVING_THE_GROUP)

    @contextmanager
    def using(self) -> Iterator[int]:
        """Gives the handle's address. Afterwards it raises what a callback has raised meanwhile."""
        with self._lock:
            if self._address is None:
                raise RuntimeError("the consumer is closed")
            yield self._address
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def close(self) -> None:
        """Safe more than once."""
        with self._lock:
            if self._address is not None:
                with self.using() as address:
                    library().rd_kafka_consumer_close(address)
                    self._destroy(0)

    def _open(self, texts: dict[str, str]) -> None:
        rd, reason = library(), ctypes.create_string_buffer(_REASON_BYTES)
        conf = rd.rd_kafka_conf_new()
        for name, callback in self._callbacks.items():
            getattr(rd, f"rd_kafka_conf_set_{name}_cb")(conf, callback)
        rd.rd_kafka_conf_enable_sasl_queue(conf, self._token_source is not None)
        names = dict.fromkeys([*(name for name in _SET_FIRST if name in texts), *texts])
        if not any(
            rd.rd_kafka_conf_set(conf, n.encode(), texts[n].encode(), reason, len(reason)) for n in names
        ):
            self._address = rd.rd_kafka_new(_CONSUMER, conf, reason, len(reason))
        if self._address is None:
            rd.rd_kafka_conf_destroy(conf)
            raise KafkaException(KafkaError(KafkaError._INVALID_ARG, text_of(reason.value)))
        rd.rd_kafka_set_log_queue(self._address, None)
        rd.rd_kafka_poll_set_consumer(self._address)
        self.queue = rd.rd_kafka_queue_get_consumer(self._address)
        # Tokens are renewed on a thread of librdkafka's, so a consumer that nobody polls gets them too.
        if self._token_source and (error := rd.rd_kafka_sasl_background_callbacks_enable(self._address)):
            rd.rd_kafka_error_destroy(error)  # The mechanism is not OAUTHBEARER, so no token is needed.

    def _destroy(self, flags: int) -> None:
        address, self._address = self._address, None
        library().rd_kafka_queue_destroy(self.queue)
        library().rd_kafka_destroy_flags(address, flags)

    def _guarded(self, handler: Callable[..., None]) -> Callable[..., int]:
        """An exception cannot pass through C. It is kept until the call returns.

        `rd_kafka_yield` would end the call sooner, but a rebalance that it ends makes `close` hang.
        """

        def callback(*arguments: Any) -> int:
            try:
                handler(*arguments)
            except BaseException as failure:
                self._failure = self._failure or failure
            return 0

        return callback

    def _on_error(self, address: int, code: int, reason: bytes, _: int) -> None:
        if code == KafkaError._FATAL:
            cause = ctypes.create_string_buffer(_REASON_BYTES)
            code = library().rd_kafka_fatal_error(address, cause, len(cause))
            raise KafkaException(KafkaError(code, text_of(cause.value), fatal=True))
        self._objects["error_cb"](KafkaError(code, text_of(reason)))

    def _on_log(self, address: int | None, level: int, facility: bytes, line: bytes) -> None:
        client = text_of(library().rd_kafka_name(address) if address else None)
        self._objects["logger"].log(
            _LOG_LEVELS[level], "%s [%s] %s", text_of(facility), client, text_of(line)
        )

    def _refresh_token(self, address: int, settings: bytes | None, _: int) -> None:
        """A failure goes to librdkafka, which reports it and asks again."""
        rd, reason = library(), ctypes.create_string_buffer(_REASON_BYTES)
        try:
            token, expiry_seconds, *rest = self._token_source(text_of(settings))
        except Exception:
            rd.rd_kafka_oauthbearer_set_token_failure(address, b"OAuth callback raised exception")
            return
        principal, extensions = rest or ("", {})
        words = [each.encode() for each in chain.from_iterable(extensions.items())]
        described = token.encode(), int(expiry_seconds * MS_PER_SECOND), principal.encode()
        extended = (ctypes.c_char_p * len(words))(*words), len(words)
        if rd.rd_kafka_oauthbearer_set_token(address, *described, *extended, reason, len(reason)):
            rd.rd_kafka_oauthbearer_set_token_failure(address, reason.value)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Python would run a signal's handler on entering a callback, where what it raises is lost."""
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    received: dict[Any, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received.items():
            handlers[number](number, frame)


def _aws_token_source(texts: Mapping[str, str]) -> Any:
    """librdkafka leaves this kind of token to the binding, whose own clients get theirs the same way."""
    if texts.get("sasl.oauthbearer.metadata.authentication.type") != "aws_iam":
        return None
    from confluent_kafka._oauthbearer.aws.aws_autowire import create_handler

    return create_handler(texts.get("sasl.oauthbearer.config", ""), texts.get("sasl.oauthbearer.extensions"))
