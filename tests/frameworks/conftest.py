"""These tests run in an environment that has PyTorch and JAX, and no TensorFlow."""

from importlib.util import find_spec

from tests.needs import missing
from tests.training.conftest import fleet, fleets, kafka_trips, trips  # noqa: F401
from tests.training.test_docs import project  # noqa: F401


def pytest_collect_file():
    if find_spec("torch") is None:
        missing("PyTorch is not installed here; `make test-frameworks` runs these tests")
