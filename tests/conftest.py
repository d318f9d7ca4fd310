import hashlib
import logging
import os
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent


def kernel_cache_folder():
    """Numba notices neither a change to a shared helper nor the bounds-check switch."""
    sources = b"".join(path.read_bytes() for path in sorted(ROOT.glob("service/headrace/kernels/*.py")))
    checked = os.environ.get("NUMBA_BOUNDSCHECK", "0")
    return ROOT / ".cache" / "numba" / f"{hashlib.sha256(sources).hexdigest()[:12]}-{checked}"


os.environ["NUMBA_CACHE_DIR"] = str(kernel_cache_folder())
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Or what a test captures would depend on whether an earlier one had filled the cache.
logging.getLogger("headrace.kernels.compiler").disabled = True

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["tests.servers.fixtures"]


@pytest.fixture(autouse=True)
def default_logging():
    """Commands set up logging for their whole process, and many tests and fixtures run one in this one."""
    for name in ("headrace", "headrace.decode"):
        logging.getLogger(name).setLevel(logging.NOTSET)
    logging.root.setLevel(logging.WARNING)
    logging.captureWarnings(False)
    # These write to an earlier test's standard error, which is closed by now. Pytest's are subclasses.
    for handler in [each for each in logging.root.handlers if type(each) is logging.StreamHandler]:
        logging.root.removeHandler(handler)


@pytest.fixture
def file_format():
    """Of the shards that other fixtures write. The mark `both_formats` runs a test with each."""
    return "tfrecord"


@pytest.fixture
def decoder_answers(monkeypatch):
    """While this event is clear, the service's partitions wait as they do for the registry."""
    from headrace.ingest.topic import DecoderBusy, Topic

    answers, decode = threading.Event(), Topic.decode

    def decode_if_answered(*given):
        if not answers.is_set():
            raise DecoderBusy
        return decode(*given)

    monkeypatch.setattr(Topic, "decode", decode_if_answered)
    return answers
