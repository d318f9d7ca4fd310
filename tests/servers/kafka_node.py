"""One Apache Kafka process on loopback, with its settings and its data."""

import subprocess

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.needs import program
from tests.servers.maven import QUICK_JVM, jars
from tests.servers.process import ServerProcess, free_port, is_listening

CLUSTER_ID = "aGVhZHJhY2UtdGVzdHMtMQ"

SETTINGS = {
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": (
        "PLAINTEXT:PLAINTEXT,SLOW:PLAINTEXT,REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURE:SASL_SSL"
    ),
    "auto.create.topics.enable": "false",
    "num.network.threads": 1,
    "num.io.threads": 2,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "group.consumer.min.session.timeout.ms": 1000,
    "group.consumer.session.timeout.ms": 6000,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 300,
    "broker.heartbeat.interval.ms": 300,
    "broker.session.timeout.ms": 6000,
    "log.retention.ms": -1,
    "log.initial.task.delay.ms": 500,
    "log.retention.check.interval.ms": 500,
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 8388608,
    "log.index.size.max.bytes": 1048576,
}


class KafkaNode:
    """`ports` has a port for each listener. `proxy_ports` has the one advertised instead, for some."""

    def __init__(self, node_id, heap, listeners, proxied, classes=None):
        class_path = f"{jars('kafka')}/*" + (f":{classes}" if classes else "")
        self._java = [program("java"), f"-Xmx{heap}", *QUICK_JVM, "-cp", class_path]
        self._java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        self.id = node_id
        self.ports = {name: free_port() for name in listeners}
        self.proxy_ports = {name: free_port() for name in proxied}
        self.address = f"127.0.0.1:{self.ports['PLAINTEXT']}"
        self.folder = self.process = None

    def format(self, folder, voters, settings):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        own = {
            "node.id": self.id,
            "process.roles": "broker,controller" if self in voters else "broker",
            "controller.quorum.voters": ",".join(f"{v.id}@127.0.0.1:{v.ports['CONTROLLER']}" for v in voters),
            "listeners": _listeners(self.ports),
            "advertised.listeners": _listeners(self.ports | self.proxy_ports),
            "log.dirs": folder / "data",
        }
        path = folder / "server.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in (SETTINGS | own | settings).items()))
        storage_tool = ["kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", path]
        subprocess.run([*self._java, *storage_tool], check=True, stdout=subprocess.DEVNULL)

    def launch(self):
        if self.process is None:
            command = [*self._java, "kafka.Kafka", self.folder / "server.properties"]
            self.process = ServerProcess(command, self.folder / "log")

    def wait_until_ready(self):
        self.process.wait_until(
            lambda: is_listening(self.ports["PLAINTEXT"]) and self.is_in_cluster(), f"Kafka node {self.id}"
        )

    def is_in_cluster(self):
        answer = metadata({"bootstrap.servers": self.address})
        return answer is not None and self.id in answer.brokers

    def stop(self, graceful):
        if self.process is not None:
            self.process.stop(graceful)
            self.process = None


def metadata(properties):
    """What the bootstrap broker says, or None. A new client has no connection to a node that is away."""
    try:
        return AdminClient(properties | {"log_level": 0}).list_topics(timeout=2)
    except KafkaException:
        return None


def _listeners(ports):
    return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())
