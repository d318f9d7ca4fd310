import pytest

from headrace.joins.matching import prepare
from headrace.steps.engine import spilling_connection
from tests.joins.offline import OfflineShop
from tests.joins.shop import Shop


@pytest.fixture
def shop(broker, topic, tmp_path):
    """On the embedded broker."""
    return Shop(broker, topic, tmp_path)


@pytest.fixture(scope="session")
def connection():
    with spilling_connection(2**28) as connection:
        prepare(connection)
        yield connection


@pytest.fixture
def offline(tmp_path, connection):
    return OfflineShop(tmp_path, connection)
