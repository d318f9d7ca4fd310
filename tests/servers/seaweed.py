"""SeaweedFS's S3 gateway on loopback. It needs no pytest, so benchmarks use it too."""

import json
import shutil
import tempfile
import uuid
from datetime import timedelta
from http.client import HTTPConnection
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.needs import program
from tests.servers.process import ServerProcess, free_port, is_listening

BUCKET, ACCESS_KEY, SECRET_KEY = "headrace", "test-access-key", "test-secret-key"
IDENTITY = {
    "name": "tests",
    "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
    "actions": ["Admin", "Read", "Write", "List"],
}
PARTS = ("master", "volume", "filer", "s3")
FLAGS = [
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=1024",
    "-volume.max=32",
    "-volume.minFreeSpace=0",
    "-volume.preStopSeconds=0",
    "-s3",
    "-s3.config=identities.json",
    "-s3.port.iceberg=0",
    "-s3.localSocket=s3.sock",
    "-filer.localSocket=filer.sock",
    "-dir=.",
]


class SeaweedS3:
    """`with SeaweedS3() as s3:` starts it. Stopping and starting keeps the port and the data."""

    bucket = BUCKET

    def __init__(self):
        self._weed = program("weed")
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-s3-"))
        (self.folder / "identities.json").write_text(json.dumps({"identities": [IDENTITY]}))
        self._ports = {f"{part}.port{kind}": free_port() for part in PARTS for kind in ("", ".grpc")}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self._process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def options(self):
        """For `output.options`. With an endpoint and static keys, no client looks for a metadata service."""
        return {
            "endpoint": self.endpoint,
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
            "region": "us-east-1",
        }

    def new_url(self):
        """A prefix that nobody else has."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def client(self, url=f"s3://{BUCKET}"):
        """A plain obstore client, to look at what the code under test stored."""
        client_options = {"allow_http": True, "timeout": timedelta(seconds=30)}
        return S3Store.from_url(
            url, client_options=client_options, retry_config={"max_retries": 0}, **self.options
        )

    def start(self):
        if self._process is None:
            ports = [f"-{flag}={port}" for flag, port in self._ports.items()]
            self._process = ServerProcess([self._weed, "server", *FLAGS, *ports], self.folder / "log")
            self._process.wait_until(lambda: is_listening(self._ports["s3.port"]), "SeaweedFS")
            self._make_bucket()
            self._process.wait_until(self._takes_writes, "SeaweedFS to take writes")

    def stop(self, graceful=False):
        if self._process is not None:
            self._process.stop(graceful)
            self._process = None

    def close(self):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
        for part in PARTS:  # No flag moves these sockets.
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(
                missing_ok=True
            )

    def _make_bucket(self):
        """A bucket is a folder in the filer, whose API needs no signature."""
        filer = HTTPConnection("127.0.0.1", self._ports["filer.port"], timeout=30)
        filer.request("POST", f"/buckets/{BUCKET}/")
        filer.getresponse().read()
        filer.close()

    def _takes_writes(self):
        try:
            self.client().put("ready", bytes(4096))
        except (BaseError, OSError):
            return False
        return True
