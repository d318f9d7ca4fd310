"""Notices when a member may have missed a change of its assignment, under group.protocol=consumer.

The coordinator sends each change once, in the answer to a heartbeat, and expects a full heartbeat from a
member that has missed an answer. librdkafka 2.16 sends one after a broken connection, but not after a
time-out. Both sides then go on with different assignments, and neither reports an error.

Only an admin client could compare the two, and its group requests can abort the process when a broker fails.
"""

import re

# Not parsed as JSON, since librdkafka does not escape client.id, and most of the text is about partitions.
_COORDINATOR = re.compile(r'"name":\s*"GroupCoordinator".*?"state":\s*"(\w+)".*?"req_timeouts":\s*(\d+)')


class HeartbeatWatch:
    """Follows one consumer's statistics, since a time-out reaches no error callback."""

    def __init__(self) -> None:
        self.should_rejoin = False
        """A request to the coordinator has timed out, and the coordinator is answering again."""
        self._timeouts = 0

    def note(self, statistics: str) -> None:
        if coordinator := _COORDINATOR.search(statistics):
            state, timeouts = coordinator[1], int(coordinator[2])
            # A member that left during the outage could not get back in, and would stop reading.
            self.should_rejoin = state == "UP" and 0 < timeouts == self._timeouts
            self._timeouts = timeouts
