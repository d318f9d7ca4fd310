import pytest

from tests.decode.envelope.tables import CONVERTERS
from tests.servers.registry_models import Confluent


@pytest.fixture(scope="module")
def schemas():
    with Confluent() as server:
        yield server


@pytest.fixture(params=CONVERTERS)
def converter(request, schemas):
    return CONVERTERS[request.param](schemas)
