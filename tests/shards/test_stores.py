"""One suite for local disk and for each kind of object store."""

import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from headrace.check.services import check_atomic_create
from headrace.errors import AccessDenied, ConfigError, Conflict, HeadraceError, Outage
from headrace.shards.dataset import Dataset
from headrace.shards.stores import client
from headrace.shards.stores.local import LocalStore
from headrace.shards.stores.location import open_store
from headrace.shards.stores.objects import Spool
from headrace.shards.verify import verify
from tests.shards.writing import (
    FACTS,
    HALVES,
    TOPIC,
    decoded,
    fill,
    ids_in,
    open_writer,
    pinned_writer,
    write,
)


@pytest.fixture(params=["disk", "s3", "azure", "gcs"])
def place(request, tmp_path):
    """An `output.path`, and the rest of `output`."""
    if request.param == "disk":
        return str(tmp_path / "données brutes"), {"options": {}}
    server = request.getfixturevalue(request.param)
    return f"{server.new_url()}/données brutes", {"options": server.options, "spool_dir": tmp_path / "spool"}


@pytest.fixture
def store(place):
    path, output = place
    with closing(open_store(f"{path}/{TOPIC}", output["options"], output.get("spool_dir"))) as opened:
        yield opened


def put(store, path, data=b"x"):
    return store.create(path, data, scratch=f"scratch/{data.hex()}")


def test_a_file_is_created_once_and_never_replaced(store):
    assert not store.exists("a/b")
    assert (put(store, "a/b", b"first"), put(store, "a/b", b"second")) == (True, False)
    assert store.exists("a/b")
    assert store.read("a/b") == b"first"
    assert store.files("scratch") == []


def test_a_race_has_one_winner(store):
    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(lambda racer: put(store, "a/b", bytes([racer])), range(2)))
    assert won.count(True) == 1
    assert store.read("a/b") == bytes([won.index(True)])


def test_what_is_absent(store):
    for read in (store.read, store.open):
        with pytest.raises(FileNotFoundError):
            read("a/b")
    with pytest.raises(FileNotFoundError):
        store.stage(["a/b"])
    store.delete("a/b")
    store.move("a/b", "c/d")
    store.sync(["e/f"])
    assert store.files("a") == store.files("c") == store.folders("a") == []


def test_listings_are_sorted_and_stay_inside_their_folder(store):
    inside = ["a/1", "a/date=2026-01-01/2", "a/z/y/3"]
    for path in [*reversed(inside), "ab/4"]:
        put(store, path)
    assert store.files("a") == inside
    assert store.folders("a") == ["date=2026-01-01", "z"]
    assert {"a", "ab"} <= set(store.folders(""))


@pytest.mark.parametrize("size", [0, 5, 17 * 2**20])
def test_a_file_is_built_staged_and_moved(store, size):
    data = np.random.default_rng(0).bytes(size)
    store.workspace("staging/a").write_bytes(data)
    store.stage(["staging/a"])
    for _ in range(2):  # The second is a rival's, which comes too late.
        store.move("staging/a", "data/b")
    assert (store.files("staging"), store.files("data")) == ([], ["data/b"])
    assert not store.workspace("staging/a").exists()
    with store.open("data/b") as file:
        assert file.read(3) + file.read() == data


def test_the_probe_passes_and_leaves_nothing(store, tmp_path):
    check_atomic_create(store)
    assert store.files("") == []
    assert list(tmp_path.iterdir()) == []


class Overwrites(LocalStore):
    def create(self, path, data, scratch):
        self.workspace(path).write_bytes(data)
        return True


class SaysNoButWrites(LocalStore):
    def create(self, path, data, scratch):
        won = super().create(path, data, scratch)
        self.workspace(path).write_bytes(data)
        return won


class LooksAndThenWrites(Overwrites):
    """Right for one writer at a time, so only a race shows it up."""

    def __init__(self, root):
        super().__init__(root)
        self._both_have_looked = threading.Barrier(2)

    def create(self, path, data, scratch):
        if self.exists(path):
            return False
        with suppress(threading.BrokenBarrierError):
            self._both_have_looked.wait(timeout=1)
        return super().create(path, data, scratch)


@pytest.mark.parametrize("kind", [Overwrites, SaysNoButWrites, LooksAndThenWrites])
def test_the_probe_refuses_a_store_that_ignores_the_condition(kind, tmp_path):
    with pytest.raises(HeadraceError, match="more than one writer"):
        check_atomic_create(kind(tmp_path))


def test_a_dataset_is_handed_over_read_and_verified(place, store):
    path, output = place
    settings = {"output": output | {"compression": "gzip"}, "splits": HALVES, "folders": "day"}
    with closing(pinned_writer(path, **settings)) as old, closing(pinned_writer(path, **settings)) as new:
        write(old, decoded(range(20), bad={3}))
        stale = fill(old.begin(old.log(0).recover(FACTS)), decoded(range(20, 50)))
        stale.roll()
        write(new, decoded(range(20, 30)))
        with pytest.raises(Conflict):
            old.log(0).commit(stale)

    dataset = Dataset(store.location, output["options"])
    ids = [each for shard in dataset.shards() for each in ids_in(shard.path, store.read(shard.path))]
    assert sorted(ids) == [*range(3), *range(4, 30)]
    assert store.files("data") == sorted(shard.path for shard in dataset.shards())
    assert [letter.offset for letter in dataset.dead_letters(*dataset.dead_letter_files())] == [3]
    assert store.files("_staging") == []
    report = verify(store)
    assert (report.problems, report.records, report.dead_letters) == ([], 29, 1)


def test_open_shards_wait_in_the_spool_and_outlast_an_outage(s3, tmp_path, monkeypatch):
    monkeypatch.setitem(client._RETRIES, "max_retries", 0)
    url = s3.new_url()
    writer = pinned_writer(url, output={"options": s3.options, "spool_dir": tmp_path})
    pending = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(10)))
    pending.roll()
    store = open_store(f"{url}/{TOPIC}", s3.options)
    assert [each.stat().st_size for each in tmp_path.glob("*/*")] == [pending.size_bytes]
    assert store.files("_staging") == []

    s3.stop()
    with pytest.raises(Outage, match="store is unavailable"):
        writer.log(0).commit(pending)
    with pytest.raises(Outage):  # Not False, which would be taken for the end of the log.
        store.exists("_begun.json")
    assert list(tmp_path.glob("*/*")) == []
    s3.start()

    (entry,) = write(writer, decoded(range(10)))
    assert (entry.first_offset, verify(store).records) == (0, 10)
    writer.close()
    assert list(tmp_path.iterdir()) == []


def test_a_killed_runs_spool_is_swept_and_a_live_ones_is_not(tmp_path):
    killed = (
        "import os, pathlib, sys; from headrace.shards.stores.objects import Spool;"
        "(Spool(pathlib.Path(sys.argv[1])).folder() / 'left').touch(); os._exit(0)"
    )
    with closing(Spool(tmp_path)) as live, closing(Spool(tmp_path)) as later:
        live.folder()
        subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
        assert len(list(tmp_path.glob("*/left"))) == 1
        assert {later.folder(), live.folder()} == set(tmp_path.iterdir())


def test_a_wrong_key_is_refused_and_never_shown(s3):
    options = s3.options | {"secret_access_key": "hunter2-hunter2", "session_token": "token-token"}
    store = open_store(s3.new_url(), options)
    for call in (store.exists, store.read, store.files, lambda path: put(store, path)):
        with pytest.raises(AccessDenied) as refusal:
            call("a")
        shown = "".join(traceback.format_exception(refusal.value))
        assert options["secret_access_key"] not in shown
        assert options["session_token"] not in shown


def test_mistakes_in_an_object_stores_settings_are_named(s3):
    with pytest.raises(ConfigError, match=r"options: unknown key 'regoin', unknown key 'tokn'$"):
        open_store(s3.new_url(), s3.options | {"regoin": "x", "skip_signature": "false", "tokn": "x"})
    with pytest.raises(ConfigError, match=r"roll\.size: an object store takes up to 4 GiB"):
        open_writer(s3.new_url(), output={"options": s3.options, "roll": {"size": "5GiB"}})
    with pytest.raises(ConfigError, match="not ftp://"):
        open_store("ftp://bucket", s3.options)
    with pytest.raises(ConfigError, match="keys as options") as refusal:
        open_store("s3://key:hunter2@bucket/prefix", s3.options)
    assert "hunter2" not in str(refusal.value)


def test_a_file_in_the_place_of_the_output_folder_is_named(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(ConfigError, match="a file is in the place of a folder"):
        pinned_writer(tmp_path / "out")


def test_a_name_that_is_taken_yet_seems_absent_is_not_retried_for_ever(tmp_path):
    (tmp_path / "entry").symlink_to("nowhere")
    assert not put(LocalStore(tmp_path), "entry")
