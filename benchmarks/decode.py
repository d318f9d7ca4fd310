"""Decoding alone, in batches of 1,024: the compiled schema, fastavro and tensorflow-io."""

import io
import json
import pickle
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import fastavro

import headrace
from benchmarks.contest import HEADRACE, sample_from
from benchmarks.measure import Sample, alternate, ratio, timed
from benchmarks.report import print_goal, print_results
from benchmarks.stage import Stage
from benchmarks.workloads import EMBEDDING_SIZE, Workload, car_sensor, embedding, nullable, ztf
from tests.needs import CACHE, ROOT

BATCH = 1024
BATCHES = 9
FASTAVRO, HANDLE, ATDS = "fastavro", "tensorflow-io, compiled handle", "tensorflow-io, ATDS reader"
EACH_TIME = "Compiling for each batch"

_TENSORFLOW_IO_MODES = {HANDLE: "handle", ATDS: "atds"}


def run(stage: Stage, scale: float, rounds: int) -> None:
    # The handle reads only flat records, and takes null for 0. The ATDS reader refuses a null.
    for workload, peers in [(car_sensor(), [HANDLE, ATDS]), (nullable(), []), (embedding(), [ATDS])]:
        results = alternate(_contenders(workload, peers, stage.folder, scale), rounds)
        print_results(f"Decoding alone: {workload.name}", results)
        if HANDLE in peers:
            print_goal("Headrace ÷ fastavro", ratio(results, HEADRACE, FASTAVRO), 20)
            print_goal(
                "Headrace ÷ tensorflow-io's better", min(ratio(results, HEADRACE, peer) for peer in peers), 8
            )
    _compare_with_compiling(scale, rounds)


def _contenders(
    workload: Workload, peers: list[str], folder: Path, scale: float
) -> dict[str, Callable[[], Sample]]:
    (text,), passes = workload.schemas, max(1, int(20 * scale))
    batches = [workload.bodies[index * BATCH : (index + 1) * BATCH] for index in range(BATCHES)]
    compiled, parsed = headrace.decode_avro_init(text), fastavro.parse_schema(json.loads(text))

    def read(batch: list[bytes]) -> list[dict]:
        return [fastavro.schemaless_reader(io.BytesIO(body), parsed) for body in batch]

    rows = read(batches[0])
    ours = compiled.decode(batches[0]).columns
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in columns.items():
        mine = [each.decode() if isinstance(each, bytes) else each for each in ours[name].to_list()]
        assert all(each is None or each == other for each, other in zip(values, mine, strict=True)), name

    container, job = folder / "rows.avro", folder / "job"
    with container.open("wb") as file:
        fastavro.writer(file, parsed, (row for batch in batches for row in read(batch)), sync_interval=2**20)
    told = {"schema": text, "batches": batches, "passes": passes, "container": str(container)}
    job.write_bytes(
        pickle.dumps(told | {"array_size": EMBEDDING_SIZE, "first_columns": list(columns.values())})
    )
    command = [_tensorflow_io_python(), "-m", "benchmarks.peers.tensorflow_io"]
    return {
        HEADRACE: lambda: timed(
            lambda: sum(len(compiled.decode(each).indexes) for each in batches * passes * 10)
        ),
        FASTAVRO: lambda: timed(lambda: sum(len(read(each)) for each in batches * passes)),
        **{peer: partial(sample_from, [*command, _TENSORFLOW_IO_MODES[peer], str(job)]) for peer in peers},
    }


def _compare_with_compiling(scale: float, rounds: int) -> None:
    (text,) = ztf().schemas
    alerts = [next(fastavro.reader(io.BytesIO(each))) for each in ztf().bodies]
    batch = [next(fastavro.block_reader(io.BytesIO(each))).bytes_.getvalue() for each in ztf().bodies] * 8
    compiled, count = headrace.decode_avro_init(text), max(1, int(200 * scale))
    assert compiled.decode(batch).columns["candid"].to_list() == [each["candid"] for each in alerts] * 8

    def decode_all(schema: Callable[[], headrace.CompiledSchema]) -> Sample:
        return timed(lambda: sum(len(schema().decode(batch).indexes) for _ in range(count)))

    contenders = {
        "The handle": partial(decode_all, lambda: compiled),
        EACH_TIME: partial(decode_all, partial(headrace.decode_avro_init, text)),
    }
    print_results(f"ZTF alerts, in batches of {len(batch)}", alternate(contenders, rounds))
    seconds = min(timeit.repeat(partial(headrace.decode_avro_init, text), number=1, repeat=20))
    print(f"\nCompiling the ZTF schema takes {seconds * 1000:.1f} ms.")


@cache
def _tensorflow_io_python() -> str:
    python = CACHE / "tensorflow-io" / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", python.parent.parent], check=True)
    subprocess.run(
        [*uv, "pip", "install", "-p", python, "-r", ROOT / "requirements/tensorflow-io.txt"], check=True
    )
    return str(python)
