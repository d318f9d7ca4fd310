"""`headrace run` in a child process."""

import re
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from urllib.request import urlopen

from tests.servers.process import wait_until

HEADRACE = Path(sys.executable).with_name("headrace")


class Replica:
    """Its log comes through a pipe, so that a limit on its files' size leaves the log alone."""

    def __init__(self, config, *flags, prefix=()):
        self.lines = []
        command = [*prefix, HEADRACE, "run", config, *flags]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self.lines.extend, args=[self.process.stderr], daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return "".join(self.lines)

    def assert_running(self):
        assert self.process.poll() is None, f"it exited with {self.wait()}:\n{self.log[-4000:]}"

    def wait_for(self, text, count=1):
        def is_logged():
            self.assert_running()
            return self.log.count(text) >= count

        try:
            wait_until(is_logged, repr(text), seconds=200)
        except TimeoutError as error:
            raise TimeoutError(f"{error} in:\n{self.log[-4000:]}") from None

    def wait_for_metric(self, name, value):
        """Until its samples add up to at least the value."""
        self.wait_for("Status page at")
        url = re.search(r"Status page at (http\S+/)", self.log)[1] + "metrics"

        def is_reached():
            self.assert_running()
            with urlopen(url, timeout=60) as page:
                samples = re.findall(rf"^headrace_{name}\b.* (\S+)$", page.read().decode(), re.MULTILINE)
            return sum(map(float, samples)) >= value

        wait_until(is_reached, f"{name} to reach {value}", seconds=200)

    def wait(self, seconds=200):
        code = self.process.wait(seconds)
        self._reader.join()
        self.process.stderr.close()
        return code

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()

    def limit_file_size(self, size=resource.RLIM_INFINITY):
        """Writes past it fail, part-way through, as on a disk that has filled."""
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
