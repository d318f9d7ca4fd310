"""An object store in a process that was forked after the store was used."""

import multiprocessing
import os

import psutil
import pytest

from headrace.errors import HeadraceError, Outage
from headrace.shards.stores.location import open_store
from tests.servers.process import wait_until

DATA = os.urandom(100_000)


@pytest.fixture
def store(s3):
    store = open_store(s3.new_url(), s3.options)
    assert store.create("folder/inner/file", DATA, "scratch")
    return store


def run_forked(check):
    """As a daemon, like a DataLoader's worker."""
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_it_reads_and_lists_and_its_relay_ends_with_it(store):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def check():
        assert store.read("folder/inner/file") == DATA
        assert (store.files("folder"), store.folders("folder")) == (["folder/inner/file"], ["inner"])
        with store.open("folder/inner/file") as file:
            file.seek(70_000)
            assert file.read() == DATA[70_000:]
        assert not store.exists("other")
        with pytest.raises(FileNotFoundError):
            store.read("other")
        (relay,) = psutil.Process().children()
        sender.send(relay.pid)

    run_forked(check)
    relay_pid = receiver.recv()
    wait_until(lambda: has_ended(relay_pid), "the relay to end")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_relay_that_dies_fails_one_request(store):
    def check():
        assert store.exists("folder/inner/file")
        psutil.Process().children()[0].kill()
        with pytest.raises(Outage, match="has ended"):
            store.read("folder/inner/file")
        assert store.read("folder/inner/file") == DATA

    run_forked(check)


def test_writing_is_refused_and_does_not_hang(store):
    def check():
        with pytest.raises(HeadraceError, match="can only read"):
            store.create("other", b"", "scratch")

    run_forked(check)
