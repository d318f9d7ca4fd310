"""The long chaos run. It exits with 1 if a record is lost, doubled or wrong, and then keeps the logs."""

import argparse
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import tests.conftest  # noqa: F401 - It points Numba at the tests' cache.
from tests.delivery.chaos.stores import Bucket, Disk
from tests.delivery.chaos.trial import PROTOCOLS, replicated_cluster, run_trial
from tests.servers.registry import FaultyRegistry
from tests.servers.seaweed import SeaweedS3

DEFAULT_PROTOCOLS = {"disk": "classic", "s3": "consumer"}
# By whether commands change the datasets meanwhile. Each of them, and each pass, reads all of a dataset.
MESSAGES, FAULTS = {False: 5_000_000, True: 500_000}, {False: 112, True: 28}


def run_on(kind, options, with_changes):
    folder, started = Path(tempfile.mkdtemp(prefix="headrace-chaos-")), time.monotonic()
    protocol = options.protocol or DEFAULT_PROTOCOLS[kind]
    with ExitStack() as servers:
        kafka, registry = servers.enter_context(replicated_cluster()), servers.enter_context(FaultyRegistry())
        for node in kafka.nodes.values():
            servers.callback(shutil.copy, node.folder / "log", folder / f"kafka-{node.id}.log")
        if kind == "s3":
            s3 = servers.enter_context(SeaweedS3())
            servers.callback(shutil.copy, s3.folder / "storage.log", folder / "seaweedfs.log")
            store = Bucket(folder, s3)
        else:
            store = Disk(folder)
        store.output |= {"format": options.format}
        print(f"On {store.name}, under group.protocol={protocol}, in {folder}", flush=True)
        count, joined, faults, losses, conflicts, commands = run_trial(
            kafka,
            registry,
            store,
            folder,
            protocol=protocol,
            records=options.messages or MESSAGES[with_changes],
            faults=options.faults or FAULTS[with_changes],
            with_changes=with_changes,
            seed=options.seed,
            on_fault=lambda fault: print(f"{time.monotonic() - started:6.0f} s  {fault}", flush=True),
        )
    shutil.rmtree(folder)
    print(
        f"{count.lost} lost, {count.doubled} doubled and {count.wrong} wrong, of {count.records:,} records "
        f"in {count.shards:,} shards, {count.dead_letters:,} dead letters and {count.tombstones:,} "
        f"tombstones, after {time.monotonic() - started:.0f} s.\n"
        f"In the join, {joined.lost} lost, {joined.doubled} doubled, {joined.false_negatives} falsely "
        f"negative and {joined.wrong} wrong, of {joined.rows:,} rows in {joined.shards:,} shards, "
        f"with {joined.positives:,} positives.\n"
        f"{faults.total()} faults: {', '.join(f'{times} {fault}' for fault, times in faults.items())}.\n"
        f"Replicas lost their partitions {losses} times, and the log refused {conflicts} commits.\n"
        + (
            f"Beside them: {', '.join(f'{n} {name}' for name, n in sorted(commands.items()))}.\n"
            * with_changes
        ),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.delivery.chaos", description=__doc__)
    parser.add_argument("--store", choices=DEFAULT_PROTOCOLS, help="by default, one and then the other")
    parser.add_argument(
        "--protocol", choices=PROTOCOLS, help="by default, classic on disk and consumer on S3"
    )
    parser.add_argument("--format", choices=["tfrecord", "parquet"], default="tfrecord")
    parser.add_argument(
        "--changes",
        action=argparse.BooleanOptionalAction,
        help="compact, retain, erase and replay; by default, with and without",
    )
    parser.add_argument("--messages", type=int)
    parser.add_argument("--faults", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for with_changes in (True, False) if options.changes is None else [options.changes]:
        for kind in [options.store] if options.store else DEFAULT_PROTOCOLS:
            run_on(kind, options, with_changes)


if __name__ == "__main__":
    main()
