import json
import re
import subprocess
import sys

from tests.docs import examples

AWKWARD = "field a\nERROR forged\r\x1b[2J\u2028é"
SCRIPT = f"""
import logging, sys
from headrace.config import LogConfig
from headrace.monitor.logs import configure_logging

configure_logging(LogConfig(format=sys.argv[1], level=sys.argv[2]))
log = logging.getLogger("headrace.ingest")
log.debug("detail")
log.info("%s", {AWKWARD!r})
logging.getLogger("httpx").info("GET http://me:password@127.0.0.1/")
log.error("failed", exc_info=ValueError({AWKWARD!r}))
"""


def logged(style, level="info"):
    result = subprocess.run([sys.executable, "-c", SCRIPT, style, level], capture_output=True, check=True)
    assert not result.stdout
    return result.stderr.decode().splitlines()


def test_text_keeps_users_text_on_one_line_and_indents_tracebacks():
    first, second, *traceback = logged("text")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z INFO +(.*)", first)[1] == (
        r"field a\nERROR forged\r\x1b[2J\u2028é"
    )
    assert second.endswith("ERROR   failed")
    assert traceback == ["    ValueError: field a", r"    ERROR forged\r\x1b[2J\u2028é"]


def test_json_is_one_object_a_line_and_other_libraries_stay_quiet():
    lines = list(map(json.loads, logged("json", "debug")))
    assert [(each["level"], each["message"]) for each in lines] == [
        ("debug", "detail"),
        ("info", AWKWARD),
        ("error", "failed"),
    ]
    assert lines[2]["exception"] == f"ValueError: {AWKWARD}"
    assert list(lines[0]) == list(json.loads(examples("docs/monitoring.md", "json")[0]))
