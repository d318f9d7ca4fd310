"""SeaweedFS's S3 gateway on loopback. It needs no pytest, so benchmarks use it too."""

import json
import shutil
import tempfile
import uuid
from datetime import timedelta
from http import HTTPStatus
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
PUBLIC_BUCKET = "public"
ANONYMOUS = {
    "name": "anonymous",
    "actions": [f"{each}:{PUBLIC_BUCKET}" for each in ("Read", "Write", "List")],
}
# Up to at least 4.41, deleting an empty folder also deletes an object that arrives at that moment.
KEEP_EMPTY_FOLDERS = {"Seaweed-X-Amz-Allow-Empty-Folders": "true"}
PARTS = ("master", "volume", "filer", "s3")
STORAGE_FLAGS = [
    "-dir=.",
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=1024",
    "-volume.max=32",
    "-volume.minFreeSpace=0",
    "-filer",
    "-filer.localSocket=filer.sock",
]
GATEWAY_FLAGS = ["-ip.bind=127.0.0.1", "-config=identities.json", "-port.iceberg=0", "-localSocket=s3.sock"]


class SeaweedS3:
    """`with SeaweedS3() as s3:` starts it. Stopping and starting keeps the port and the data."""

    bucket = BUCKET

    def __init__(self):
        self._weed = program("weed")
        self.folder = Path(tempfile.mkdtemp(prefix="headrace-s3-"))
        (self.folder / "identities.json").write_text(json.dumps({"identities": [IDENTITY, ANONYMOUS]}))
        self._ports = {part: (free_port(), free_port()) for part in PARTS}  # HTTP, then gRPC.
        self.endpoint = f"http://127.0.0.1:{self._ports['s3'][0]}"
        self._storage = self._gateway = None

    def __enter__(self):
        try:
            self._start_storage()
            self.start()
            # Once it has a volume, a new master holds writes until it is 15 s old. No test should meet that.
            self._gateway.wait_until(self._takes_writes, "SeaweedFS to warm up")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def options(self):
        return self.options_at(self.endpoint)

    def options_at(self, endpoint):
        """For `output.options`. With an endpoint and static keys, no client looks for a metadata service."""
        return {
            "endpoint": endpoint,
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
        if self._gateway is None:
            port, grpc_port = self._ports["s3"]
            ports = [
                f"-port={port}",
                f"-port.grpc={grpc_port}",
                "-filer=127.0.0.1:{}.{}".format(*self._ports["filer"]),
            ]
            self._gateway = ServerProcess([self._weed, "s3", *GATEWAY_FLAGS, *ports], self.folder / "s3.log")
            self._gateway.wait_until(self._takes_writes, "SeaweedFS to take writes")

    def stop(self):
        """Kill the gateway alone: a restarted master would warm up again."""
        if self._gateway is not None:
            self._gateway.stop()
            self._gateway = None

    def close(self):
        self.stop()
        if self._storage is not None:
            self._storage.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
        for part, (_, grpc_port) in self._ports.items():  # No flag moves these sockets.
            Path(f"/tmp/seaweedfs-{part}-grpc-{grpc_port}.sock").unlink(missing_ok=True)

    def _start_storage(self):
        command = [self._weed, "server", *STORAGE_FLAGS]
        for part in ("master", "volume", "filer"):
            command += [f"-{part}.port={self._ports[part][0]}", f"-{part}.port.grpc={self._ports[part][1]}"]
        self._storage = ServerProcess(command, self.folder / "storage.log")
        self._storage.wait_until(lambda: is_listening(self._ports["filer"][0]), "SeaweedFS")
        # A bucket is a folder in the filer, whose API needs no signature.
        filer = HTTPConnection("127.0.0.1", self._ports["filer"][0], timeout=30)
        for bucket in (BUCKET, PUBLIC_BUCKET):
            filer.request("POST", f"/buckets/{bucket}/")
            filer.getresponse().read()
            filer.request("PUT", f"/buckets/{bucket}?tagging", headers=KEEP_EMPTY_FOLDERS)
            answer = filer.getresponse()
            assert (answer.status, answer.read()) == (HTTPStatus.ACCEPTED, b"")
        filer.close()

    def _takes_writes(self):
        try:
            self.client().put(f"ready/{uuid.uuid4()}", bytes(4096))
        except (BaseError, OSError):
            return False
        return True
