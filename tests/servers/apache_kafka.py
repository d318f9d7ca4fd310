"""Apache Kafka as one KRaft node on loopback. It needs no pytest, so benchmarks use it too."""

import shutil
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from tests.needs import program
from tests.servers.certificates import write_certificate
from tests.servers.maven import QUICK_JVM, jars
from tests.servers.process import ServerProcess, free_port, is_listening, wait_until

USER, PASSWORD = "trainer", "pass=word=="

SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:{port},SECURE://127.0.0.1:{secure_port},CONTROLLER://127.0.0.1:{controller_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=SCRAM-SHA-256
listener.name.secure.scram-sha-256.sasl.jaas.config=\
org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PEM
ssl.keystore.location={keystore}
log.dirs={folder}/data
auto.create.topics.enable=false
num.network.threads=1
num.io.threads=2
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=500
group.consumer.min.session.timeout.ms=1000
group.consumer.session.timeout.ms=6000
group.consumer.min.heartbeat.interval.ms=100
group.consumer.heartbeat.interval.ms=300
broker.heartbeat.interval.ms=300
broker.session.timeout.ms=6000
log.retention.ms=-1
log.initial.task.delay.ms=500
log.retention.check.interval.ms=500
log.cleaner.backoff.ms=200
log.cleaner.dedupe.buffer.size=8388608
log.index.size.max.bytes=1048576
"""


class ApacheKafka:
    """`with ApacheKafka() as kafka:` starts it. Stopping and starting keeps the ports and the data."""

    def __init__(self, heap="512m"):
        self._java = [program("java"), f"-Xmx{heap}", *QUICK_JVM, "-cp", f"{jars('kafka')}/*"]
        self._java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-kafka-"))
        self.port, self.secure_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.certificate, keystore = write_certificate(self.folder)
        self._settings = self.folder / "server.properties"
        self._settings.write_text(
            SETTINGS.format(controller_port=free_port(), keystore=keystore, **vars(self))
        )
        self._process = None

    def __enter__(self):
        try:
            storage_tool = ["kafka.tools.StorageTool", "format", "-t", "aGVhZHJhY2UtdGVzdHMtMQ", "-c"]
            subprocess.run(
                [*self._java, *storage_tool, self._settings], check=True, stdout=subprocess.DEVNULL
            )
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def properties(self):
        return {"bootstrap.servers": self.address}

    @cached_property
    def secure_properties(self):
        """For the listener with SCRAM over TLS. The password holds `=`."""
        credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096)
        user = UserScramCredentialUpsertion(USER, credential, PASSWORD.encode())
        self.admin.alter_user_scram_credentials([user])[USER].result()
        properties = {
            "bootstrap.servers": f"127.0.0.1:{self.secure_port}",
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.certificate),
            "sasl.mechanism": "SCRAM-SHA-256",
            "sasl.username": USER,
            "sasl.password": PASSWORD,
        }
        wait_until(lambda: answers(properties), "the SCRAM user")
        return properties

    @cached_property
    def admin(self):
        return AdminClient(self.properties | {"log_level": 0, "reconnect.backoff.max.ms": 200})

    def start(self):
        if self._process is None:
            self._process = ServerProcess([*self._java, "kafka.Kafka", self._settings], self.folder / "log")
            self._process.wait_until(lambda: is_listening(self.port) and answers(self.properties), "Kafka")

    def stop(self, graceful=True):
        """After a kill, the next start waits some seconds for the old session to expire."""
        if self._process is not None:
            self._process.stop(graceful)
            self._process = None

    def close(self):
        vars(self).pop("admin", None)
        self.stop(graceful=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def create_topic(self, name, partitions=1, config=None):
        self.admin.create_topics([NewTopic(name, partitions, config=config or {})])[name].result()
        wait_until(lambda: self._serves(name, partitions), f"topic {name}")

    def add_partitions(self, name, total):
        self.admin.create_partitions([NewPartitions(name, total)])[name].result()
        wait_until(lambda: self._serves(name, total), f"partitions of {name}")

    def delete_topic(self, name):
        self.admin.delete_topics([name])[name].result()
        wait_until(lambda: name not in self.admin.list_topics(timeout=30).topics, f"{name} to go")

    def delete_records(self, name, partition, before_offset):
        """What retention does, at once."""
        for request in self.admin.delete_records([TopicPartition(name, partition, before_offset)]).values():
            request.result()

    def _serves(self, name, partitions):
        if len(self.admin.list_topics(name, timeout=30).topics[name].partitions) < partitions:
            return False
        ends = self.admin.list_offsets(
            {TopicPartition(name, p): OffsetSpec.latest() for p in range(partitions)}
        )
        return not any(request.exception() for request in ends.values())


def answers(properties):
    try:
        return bool(AdminClient(properties | {"log_level": 0}).list_topics(timeout=2).brokers)
    except KafkaException:
        return False
