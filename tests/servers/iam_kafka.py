"""Apache Kafka with a listener that checks MSK's IAM tokens, over TLS. It knows one secret key."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.needs import program
from tests.servers.certificates import write_certificate
from tests.servers.kafka_node import KafkaNode
from tests.servers.kafka_server import KafkaServer
from tests.servers.maven import QUICK_JVM, jars
from tests.servers.moto import REGION, SECRET_KEY

VALIDATOR = Path(__file__).with_name("MskTokenValidator.java")
LOGIN_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"


class IamKafka(KafkaServer):
    """As on MSK, a connection ends with its token unless the client authenticates again."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-kafka-"))
        self._node = KafkaNode(1, "512m", ["PLAINTEXT", "SECURE", "CONTROLLER"], [], classes=self.folder)
        self.address = self._node.address
        self._certificate, self._keystore = write_certificate(self.folder)
        self._accepted = self.folder / "accepted"

    @property
    def iam_properties(self):
        return {
            "bootstrap.servers": f"127.0.0.1:{self._node.ports['SECURE']}",
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "AWS_MSK_IAM",
            "ssl.ca.location": str(self._certificate),
        }

    def accepted(self, access_key):
        """The times, in seconds, at which this key signed the tokens that have been accepted."""
        lines = map(str.split, self._accepted.read_text().splitlines())
        return [int(signed_ms) / 1000 for key, signed_ms in lines if key == access_key]

    def start(self):
        self._node.launch()
        self._node.wait_until_ready()

    def close(self):
        vars(self).pop("admin", None)
        self._node.stop(graceful=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _format(self):
        # A runtime without the javac command still has the compiler's module.
        javac = [program("java"), *QUICK_JVM, "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none"]
        (clients,) = jars("kafka").glob("kafka-clients-*.jar")
        subprocess.run([*javac, "-cp", clients, "-d", self.folder, VALIDATOR], check=True)
        self._accepted.touch()
        options = f'region="{REGION}" secret="{SECRET_KEY}" accepted="{self._accepted}"'
        options += ' unsecuredLoginStringClaim_sub="broker"'  # The broker makes a token of its own, unused.
        listener = "listener.name.secure.oauthbearer"
        settings = {
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            f"{listener}.sasl.jaas.config": f"{LOGIN_MODULE} required {options};",
            f"{listener}.sasl.server.callback.handler.class": VALIDATOR.stem,
            "connections.max.reauth.ms": 3_600_000,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._keystore,
        }
        self._node.format(self.folder, [self._node], settings)
