import pytest

from tests.ingest.rig import Rig


@pytest.fixture
def rig(kafka, topic, tmp_path):
    """On Apache Kafka. Each test makes the topic that it needs."""
    return Rig(kafka, topic, tmp_path)
