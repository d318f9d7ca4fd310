import pytest

from tests.evolve.changing import Changing
from tests.shards.conftest import no_fsync  # noqa: F401 - a fixture.


@pytest.fixture
def changing(broker, topic, tmp_path, registry, file_format):
    broker.create_topic(topic, 2)
    return Changing(broker, topic, tmp_path, registry, file_format)
