"""Runs the benchmarks. Run them on an otherwise idle machine."""

import argparse
import importlib
import os

from benchmarks.stage import staged

NAMES = [
    "ingest",
    "ingest_parquet",
    "decode",
    "decode_arrow",
    "ingest_protobuf",
    "ingest_json",
    "growth",
    "strain",
    "statistics_cost",
    "long_log",
    "read_kafka",
    "kafka_dataset",
    "read_back",
    "record_input",
    "row_steps",
    "joins",
    "vocabulary",
    "changes",
    "first_use",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--scale", type=float, default=1, help="a share of the usual number of records")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with staged() as stage:
        for name in options.names:
            importlib.import_module(f"benchmarks.{name}").run(stage, options.scale, options.rounds)


main()
