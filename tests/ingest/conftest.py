import pytest

from tests.ingest.rig import Rig


@pytest.fixture
def rig(broker, topic, tmp_path):
    """On the embedded broker, with two partitions."""
    broker.create_topic(topic, 2)
    return Rig(broker, topic, tmp_path)
