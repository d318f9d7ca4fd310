"""`headrace verify`, on sound datasets, damaged ones and ones that are being written."""

import itertools
import os
import shutil
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import pytest

from headrace.cli import run_command
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.cli.desk import without_notice
from tests.shards.faults import ObjectLike, Stepped, consume, new_store
from tests.shards.writing import FACTS, TOPIC, decoded, edit, pinned_writer, write

pytestmark = pytest.mark.usefixtures("no_fsync")

SHARD, ENTRY = "data/00000-0000000002.tfrecord", "_log/00000/0000000002.json"
LETTERS, SUMMARY = "dead-letters/00000-0000000001.jsonl", "_summaries/00000/0000000000-0000000031.json"


@pytest.fixture
def root(tmp_path):
    """33 shards of 3 records, and one dead letter."""
    write(pinned_writer(tmp_path, output={"roll": {"records": 3}}), decoded(range(100), bad={1}))
    return tmp_path / TOPIC


@pytest.fixture
def command(monkeypatch, capsys):
    def run(dataset):
        monkeypatch.setattr(sys, "argv", ["headrace", "verify", str(dataset)])
        with pytest.raises(SystemExit) as ending:
            run_command()
        return ending.value.code, "".join(capsys.readouterr())

    return run


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def flip_under_a_matching_checksum(root):
    flip(root / SHARD, 20)
    edit(root / ENTRY, lambda entry: entry["shards"][0].update(crc32=zlib.crc32((root / SHARD).read_bytes())))


def unpublish(root, index):
    shard = Dataset(root).shards()[index]
    (root / shard.path).rename(root / shard.staged)


def remove(*patterns):
    return lambda root: [path.unlink() for pattern in patterns for path in root.glob(pattern)]


def copy(source, target):
    return lambda root: shutil.copy(root / source, root / target)


def change(path, **fields):
    return lambda root: edit(root / path, lambda document: document.update(fields))


def change_shard(**fields):
    return lambda root: edit(root / ENTRY, lambda entry: entry["shards"][0].update(fields))


DAMAGE = {
    f"{SHARD} is damaged at offset 0: the record's payload fails": flip_under_a_matching_checksum,
    "the file ends inside the record": lambda root: os.truncate(root / SHARD, 30),
    f"{SHARD} is damaged: it has 0 bytes": lambda root: os.truncate(root / SHARD, 0),
    f"{SHARD} is damaged: its checksum": copy("data/00000-0000000003.tfrecord", SHARD),
    "it has 3 records, and the log says 4": change_shard(count=4),
    f"{LETTERS} is damaged: its checksum": lambda root: flip(root / LETTERS, 20),
    f"{SHARD} is missing, though older shards": remove(SHARD),
    f"{SHARD} was never published": partial(unpublish, index=1),
    "data/copy.tfrecord is a stray": copy(SHARD, "data/copy.tfrecord"),
    "data/.hidden.tfrecord is a stray": copy(SHARD, "data/.hidden.tfrecord"),
    r"data/\x1b[2J\n is a stray": copy(SHARD, "data/\x1b[2J\n"),
    f"{ENTRY} is missing from the log\n": remove(ENTRY),
    "0000000010.json is missing from the log, and so are the next 9": remove("_log/*/000000001?.json"),
    "0000000030.json is missing from the log": remove("_log/*/000000003?.json", "data/*-000000003?.*"),
    "9999999999.json is a copy of another entry": copy(ENTRY, "_log/00000/9999999999.json"),
    f"{ENTRY} is damaged": lambda root: os.truncate(root / ENTRY, 30),
    f"{ENTRY} starts at offset 3, and the one before ends at 4": change(ENTRY, first_offset=3),
    f"{ENTRY} runs backwards": change(ENTRY, next_offset=0),
    f"{ENTRY} belongs to another dataset": change(ENTRY, dataset_id="other"),
    f"{ENTRY} has another topic id": change(ENTRY, topic_id="other"),
    f"{ENTRY} names features version 7": change(ENTRY, features_version=7),
    f"{ENTRY} has damaged statistics": change_shard(statistics={"rows": 3}),
    f"{SUMMARY} does not match its entries": change(SUMMARY, shards=[]),
    "_features/00000.json is damaged": change("_features/00000.json", features=[{}]),
    "_features/00000.json is missing": remove("_features/*"),
    "_begun.json is missing": remove("_begun.json"),
}


def test_a_sound_dataset_passes_and_is_left_alone(root, command):
    (root / "data/.DS_Store").touch()
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    code, output = command(root)
    assert code == 0
    assert "99 records in 33 shards and 1 dead letter" in output
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize("problem", DAMAGE)
def test_damage_is_named_and_fails(problem, root, command):
    DAMAGE[problem](root)
    code, output = command(root)
    assert code == 1
    assert problem in output


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_any_flipped_byte_of_a_compressed_shard_is_found(compression, tmp_path):
    (entry,) = write(pinned_writer(tmp_path, output={"compression": compression}), decoded(range(3)))
    store, (shard,) = LocalStore(tmp_path / TOPIC), entry.shards
    for at in range(shard.size):
        flip(store.local_path(shard.path), at)
        (problem,) = verify(store).problems
        assert problem.startswith(f"{shard.path} is damaged")
        flip(store.local_path(shard.path), at)


def test_what_is_no_damage_is_noted_and_passes(root, command):
    writer = pinned_writer(root.parent)
    pending = writer.begin(writer.log(1).recover(FACTS))
    pending.record_gap(0, 40)
    pending.advance(40)
    pending.roll()
    writer.log(1).commit(pending)
    unpublish(root, -1)
    remove("data/*-000000000?.*", LETTERS)(root)
    code, output = command(root)
    assert code == 0
    for note in ("Expired: 10 files", "waiting for a writer to publish: 1 file", "were read: 40 offsets"):
        assert note in output


def test_an_expiry_that_overtakes_the_check_is_no_damage(root):
    def expire(so_far):
        if so_far.entries == 3:
            remove("data/*-000000000?.*")(root)

    report = verify(LocalStore(root), expire)
    assert (report.problems, report.expired) == ([], 7)


def test_a_place_with_no_dataset_is_wrong_usage(root, command):
    assert command(root.parent) == (2, f"error: there is no dataset at {root.parent}; try {root}\n")
    assert command(root / "nothing")[0] == command(root / SHARD)[0] == 2


@pytest.mark.parametrize("kind", [LocalStore, ObjectLike])
def test_it_passes_after_every_step_of_a_writer(kind, tmp_path):
    store, reports = new_store(kind, tmp_path), []

    def around(_name, _arguments, perform):
        if store.files("_features"):
            reports.append(verify(store))
        return perform()

    consume(store, around)
    assert [(report.problems, report.expired) for report in reports] == [([], 0)] * len(reports)
    assert any(report.unpublished for report in reports)


def test_it_passes_with_a_writer_at_work_after_any_of_its_own_steps(tmp_path):
    for step in itertools.count():
        store, steps = new_store(LocalStore, tmp_path / str(step)), itertools.count()
        consume(store, end=4)
        unpublish(store.local_path(""), -1)

        def around(_name, _arguments, perform, store=store, steps=steps, step=step):
            if next(steps) == step:
                consume(store)
            return perform()

        report = verify(Stepped(store, around))
        assert (report.problems, report.expired) == ([], 0)
        if next(steps) <= step:
            break


def test_the_installed_command_reads_s3_with_settings_from_the_environment(s3):
    url = s3.new_url()
    writer = pinned_writer(url, output={"options": s3.options})
    write(writer, decoded(range(5)))
    writer.close()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {f"AWS_{key.upper()}": value for key, value in s3.options.items()}
    arguments = [Path(sys.executable).with_name("headrace"), "verify", f"{url}/{TOPIC}"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (done.returncode, without_notice(done.stderr)) == (0, "")
    assert "5 records in 1 shard" in done.stdout
