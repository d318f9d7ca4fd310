import pytest

from tests.joins.shop import Shop


@pytest.fixture
def shop(broker, topic, tmp_path):
    """On the embedded broker."""
    return Shop(broker, topic, tmp_path)
