"""The real Apicurio Registry 2.3, in memory and on loopback."""

import json
import shutil
import tarfile
import tempfile
from http.client import HTTPConnection
from pathlib import Path

from tests.needs import program
from tests.servers.maven import QUICK_JVM, jars
from tests.servers.process import ServerProcess, free_port, is_listening


class Apicurio:
    def __enter__(self):
        java, (archive,) = program("java"), jars("apicurio").glob("*.tar.gz")
        self._folder, self._port = Path(tempfile.mkdtemp(prefix="headrace-apicurio-")), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        with tarfile.open(archive) as files:
            files.extractall(self._folder, filter="data")
        (runner,) = self._folder.glob("*-runner.jar")
        address = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}"]
        self._process = ServerProcess(
            [java, "-Xmx384m", *QUICK_JVM, *address, "-jar", runner], self._folder / "log"
        )
        self._process.wait_until(lambda: is_listening(self._port), "Apicurio")
        return self

    def __exit__(self, *_):
        self._process.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def properties(self):
        """The `schema_registry` section, for its Confluent-compatible API."""
        return {"url": f"{self.url}/apis/ccompat/v6"}

    def create_artifact(self, name, avro_schema):
        """Register through Apicurio's own API. The answer holds `globalId` and `contentId`."""
        headers = {
            "Content-Type": "application/json",
            "X-Registry-ArtifactId": name,
            "X-Registry-ArtifactType": "AVRO",
        }
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        connection.request("POST", "/apis/registry/v2/groups/default/artifacts", avro_schema, headers)
        answer = json.load(connection.getresponse())
        connection.close()
        return answer
