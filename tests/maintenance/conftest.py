import os

import pytest

from tests.joins.conftest import connection, offline, shop  # noqa: F401 - They are fixtures.
from tests.maintenance.orders import Orders


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """These tests commit thousands of times, and waiting for the disk would only cost time."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def output():
    return {}


@pytest.fixture
def orders(tmp_path, output):
    return Orders(tmp_path, **output)
