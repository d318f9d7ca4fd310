"""Fixtures that start servers. Each imports its server on use, so that other tests start quickly."""

import os
import re
import uuid

import pytest


@pytest.fixture(scope="session", autouse=True)
def _no_metadata_service():
    """A store's client that lacks credentials asks a closed port, and never the machine's cloud."""
    closed = "127.0.0.1:1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_METADATA_ENDPOINT", f"http://{closed}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("GCE_METADATA_HOST", closed)
        patch.setenv("GCE_METADATA_IP", closed)
        patch.setenv("IDENTITY_ENDPOINT", f"http://{closed}/metadata/identity/oauth2/token")
        yield


@pytest.fixture
def topic(request):
    """A topic name that no other test has."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', request.node.name)[:40]}-{uuid.uuid4().hex[:6]}"


@pytest.fixture
def broker():
    """A fresh embedded broker."""
    from headrace.demo.broker import EmbeddedBroker

    with EmbeddedBroker() as server:
        yield server


@pytest.fixture(scope="session")
def _kafka_server():
    from tests.servers.apache_kafka import ApacheKafka

    with ApacheKafka() as server:
        yield server


@pytest.fixture
def kafka(_kafka_server):
    """The session's Apache Kafka, started again if an earlier test left it stopped."""
    _kafka_server.start()
    return _kafka_server


@pytest.fixture(params=["broker", "kafka"])
def any_broker(request):
    """Runs a test on both brokers, which keeps the embedded one honest."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def registry():
    from tests.servers.registry import FaultyRegistry

    with FaultyRegistry() as server:
        yield server


@pytest.fixture(scope="session")
def _s3_server():
    from tests.servers.seaweed import SeaweedS3

    with SeaweedS3() as server:
        yield server


@pytest.fixture
def s3(_s3_server):
    """The session's SeaweedFS, started again if an earlier test left it stopped."""
    _s3_server.start()
    return _s3_server


@pytest.fixture
def gcs(s3):
    from tests.servers.gcs import GcsOnSeaweed

    with GcsOnSeaweed(s3.endpoint) as server:
        yield server


@pytest.fixture(scope="session")
def azure():
    from tests.servers.azurite import Azurite

    with Azurite() as server:
        yield server


@pytest.fixture(scope="session")
def apicurio():
    from tests.servers.apicurio import Apicurio

    with Apicurio() as server:
        yield server


@pytest.fixture(scope="session")
def _moto_server():
    from tests.servers.moto import Moto

    with Moto() as server:
        yield server


@pytest.fixture
def aws(_moto_server, monkeypatch, tmp_path):
    """Glue and STS on moto. The environment leads to it alone, and holds no credentials and no region."""
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_ENDPOINT_URL", _moto_server.endpoint)
    yield _moto_server
    _moto_server.reset()
