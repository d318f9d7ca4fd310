"""`headrace run --until-end`, with every default that the job does not change."""

import json
from pathlib import Path

from benchmarks.peers.job import Job, serve
from headrace.cli import app


def ingest(job: Job) -> int:
    config = Path(f"{job.output}.yaml")
    output = job.config.get("output", {}) | {"path": job.output}
    config.write_text(json.dumps(job.config | {"output": output, "http": {"port": 0}}))
    app(["run", str(config), "--until-end"], standalone_mode=False)
    return job.messages


if __name__ == "__main__":
    serve(ingest)
