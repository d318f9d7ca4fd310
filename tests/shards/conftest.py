import os

import pytest


@pytest.fixture
def no_fsync(monkeypatch):
    """For tests that commit thousands of times, where waiting for the disk would only cost time."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
