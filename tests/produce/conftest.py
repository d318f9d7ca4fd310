import pytest

from tests.cli.desk import Desk


@pytest.fixture
def desk(tmp_path, broker, registry):
    return Desk(tmp_path, broker, registry=registry)
