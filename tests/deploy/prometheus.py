"""Prometheus with the compose stack's config and rules, scraping one address often."""

import re
import shutil
import time
from contextlib import contextmanager, suppress

import httpx2
import yaml

from tests.needs import ROOT, program
from tests.servers.process import ServerProcess, free_port, wait_until

CONFIG_FOLDER = ROOT / "deploy/prometheus"
FLAGS = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
STEP_SECONDS = 0.25
GRAFANA_VARIABLES = {"topic": ".*", "feature": ".*", "__rate_interval": "10s", "__range": "30m"}


@contextmanager
def prometheus(folder, target):
    server_program, address = program("prometheus"), f"127.0.0.1:{free_port()}"
    shutil.copytree(CONFIG_FOLDER, folder)
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    job |= {"static_configs": [{"targets": [target]}], "scrape_interval": "500ms"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    server = ServerProcess([server_program, f"--web.listen-address={address}", *FLAGS], folder / "log")
    with httpx2.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client:

        def is_ready():
            with suppress(httpx2.TransportError):
                return client.get("/-/ready").is_success

        server.wait_until(is_ready, "Prometheus")
        try:
            yield Prometheus(client)
        finally:
            server.stop()


class Prometheus:
    def __init__(self, client):
        self._client, self._started_at = client, time.time()

    def ask(self, path, **parameters):
        answer = self._client.get(f"/api/v1/{path}", params=parameters)
        assert answer.is_success, f"{parameters}: {answer.text}"
        return answer.json()["data"]

    def now(self, query, ahead_seconds=0):
        """The labels of each series that the query gives."""
        found = self.ask("query", query=as_grafana_sends(query), time=time.time() + ahead_seconds)
        return [series["metric"] for series in found["result"]]

    def wait_for(self, query, ahead_seconds=0):
        return wait_until(lambda: self.now(query, ahead_seconds), query)

    def history(self, query):
        """Every value that the query has had."""
        # One step past now, or the last step could fall just before the newest sample.
        span = {"start": self._started_at, "end": time.time() + STEP_SECONDS, "step": STEP_SECONDS}
        found = self.ask("query_range", query=as_grafana_sends(query), **span)
        return [float(value) for series in found["result"] for _, value in series["values"]]


def as_grafana_sends(query):
    return re.sub(r"\$(\w+)", lambda found: GRAFANA_VARIABLES[found[1]], query)
