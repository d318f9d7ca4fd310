import json

import pytest

from headrace.kafka.heartbeats import HeartbeatWatch


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([("UP", 0), ("DOWN", 0), ("UP", 0)], [False, False, False]),
        ([("UP", 1), ("UP", 3), ("UP", 3)], [False, False, True]),
        ([("UP", 1), ("CONNECT", 1), ("UP", 1)], [False, False, True]),
    ],
)
def test_a_member_rejoins_only_once_its_coordinator_has_stopped_timing_out(reports, expected):
    watch, seen = HeartbeatWatch(), []
    other = {"name": "broker:9092/1", "state": "UP", "req_timeouts": 7}
    for state, timeouts in reports:
        coordinator = {"name": "GroupCoordinator", "state": state, "req_timeouts": timeouts}
        watch.note(json.dumps({"brokers": {each["name"]: each for each in (other, coordinator)}}))
        seen.append(watch.should_rejoin)
    assert seen == expected
