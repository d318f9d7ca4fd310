"""`headrace run CONFIG --until-end`, timed from its start. The second argument is its number of rows."""

import json
import sys

from benchmarks.measure import timed
from headrace.cli import app

if __name__ == "__main__":
    config, rows = sys.argv[1:]
    print(json.dumps(timed(lambda: app(["run", config, "--until-end"], standalone_mode=False) or int(rows))))
