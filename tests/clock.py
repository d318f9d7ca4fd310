import time


class FastForwardClock:
    """The real clock, which a test can move ahead in place of waiting."""

    skipped_seconds = 0

    def advance(self, seconds):
        self.skipped_seconds += seconds

    def monotonic(self):
        return time.monotonic() + self.skipped_seconds

    def time(self):
        return time.time() + self.skipped_seconds
