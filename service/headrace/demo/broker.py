"""A Kafka broker inside this process: librdkafka's mock cluster, which speaks the protocol on loopback.

It keeps only about 5 MiB of each partition, delivers aborted records and cannot look up a timestamp.
"""

import ctypes
from typing import Self

from headrace.errors import HeadraceError
from headrace.kafka.librdkafka import library

_PRODUCER = 0
_BROKER_ID = 1


class EmbeddedBroker:
    def __init__(self) -> None:
        self._library = library()
        for name in ("rd_kafka_conf_new", "rd_kafka_new", "rd_kafka_mock_cluster_new"):
            getattr(self._library, name).restype = ctypes.c_void_p
        self._library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings = ctypes.c_void_p(self._library.rd_kafka_conf_new())
        self._library.rd_kafka_conf_set(settings, b"log_level", b"0", None, ctypes.c_size_t(0))
        self._client = ctypes.c_void_p(
            self._library.rd_kafka_new(_PRODUCER, settings, None, ctypes.c_size_t(0))
        )
        self._cluster = ctypes.c_void_p(self._library.rd_kafka_mock_cluster_new(self._client, 1))
        if not self._cluster:
            raise HeadraceError("the embedded broker could not listen on 127.0.0.1")
        self.address: str = self._library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        # Without a controller there are no topic ids. Older libraries have neither of these settings.
        for setting, value in (("set_controller_id", _BROKER_ID), ("group_initial_rebalance_delay_ms", 0)):
            if function := getattr(self._library, f"rd_kafka_mock_{setting}", None):
                function(self._cluster, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def properties(self) -> dict[str, str]:
        """The `kafka` section of a config."""
        return {"bootstrap.servers": self.address}

    def create_topic(self, name: str, partitions: int = 1) -> None:
        self._call("topic_create", name.encode(), partitions, 1)

    def stop(self) -> None:
        """Drop every connection and refuse new ones. The messages are kept."""
        self._call("broker_set_down", _BROKER_ID)

    def start(self) -> None:
        self._call("broker_set_up", _BROKER_ID)

    def close(self) -> None:
        if self._cluster:
            self._library.rd_kafka_mock_cluster_destroy(self._cluster)
            self._library.rd_kafka_destroy(self._client)
            self._cluster = ctypes.c_void_p()

    def _call(self, action: str, *arguments: int | bytes) -> None:
        if not self._cluster:
            raise HeadraceError("the embedded broker is closed")
        if code := getattr(self._library, f"rd_kafka_mock_{action}")(self._cluster, *arguments):
            raise HeadraceError(f"the embedded broker refused {action}, with Kafka error {code}")
