"""Answers from an object store that mean "not yet", "not all" or "not sure". A proxy makes each one."""

from contextlib import closing
from itertools import count

import obstore
import pytest

from headrace.errors import HeadraceError, Outage
from headrace.maintenance.commit import Changer
from headrace.maintenance.compact import compact
from headrace.shards.stores import client, objects
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.servers.http_proxy import Answer, HttpProxy
from tests.shards.writing import FACTS, TOPIC, decoded, fill, ids_in, pinned_writer, write

DATA = b"0123456789"


def error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setitem(client._RETRIES, "max_retries", 0)
    monkeypatch.setattr(objects, "_CREATE_DELAYS_SECONDS", (0, 0, 0))


@pytest.fixture
def server(request):
    return request.getfixturevalue(getattr(request, "param", "s3"))


@pytest.fixture
def proxy(server):
    with HttpProxy(server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def store(server, proxy, tmp_path):
    with closing(open_store(server.new_url(), server.options_at(proxy.endpoint), tmp_path)) as store:
        yield store


def stage(store, path, data=DATA):
    store.workspace(path).write_bytes(data)
    store.stage([path])


on_azure = pytest.mark.parametrize("server", ["azure"], indirect=True)
on_both = pytest.mark.parametrize("server", ["s3", "azure"], indirect=True)


@on_azure
@pytest.mark.parametrize("piece_bytes", [300, 2**20], ids=["in blocks", "at once"])
def test_a_shard_on_azure_is_whole_whenever_its_writer_dies(server, proxy, monkeypatch, piece_bytes):
    """Every copy stays pending, which on Azure leaves an empty file. Azurite's own are done at once."""
    monkeypatch.setattr(objects, "_UPLOAD_PIECE_BYTES", piece_bytes)

    def die_after(requests):
        url, left = server.new_url(), count(requests, -1)
        store = open_store(f"{url}/{TOPIC}", server.options)

        def shards():
            return [ids_in(path, store.read(path)) for path in store.files("data")]

        def pending_copy(request):
            if "x-ms-copy-source" in request.headers:
                obstore.put(store._client, request.path.partition(f"/{TOPIC}/")[2], b"")
                return Answer(202, headers={"x-ms-copy-status": "pending"})
            return None

        proxy.answer = pending_copy
        output = {"options": server.options_at(proxy.endpoint)}
        with closing(pinned_writer(url, output=output)) as dying:
            pending = fill(dying.begin(dying.log(0).recover(FACTS)), decoded(range(10)))
            pending.roll()
            proxy.answer = lambda request: (
                Answer(500)
                if request.method not in ("GET", "HEAD") and next(left) <= 0
                else pending_copy(request)
            )
            try:
                dying.log(0).commit(pending)
                died = False
            except Outage:
                died = True
        assert shards() in ([], [list(range(10))])

        proxy.answer = pending_copy
        with closing(pinned_writer(url, output=output)) as heir:
            committed = heir.log(0).recover(FACTS).next_offset
        assert shards() == ([list(range(10))] if committed else [])
        assert (store.files("_staging"), verify(store).problems) == ([], [])
        return died, committed

    outcomes = [die_after(0)]
    while outcomes[-1][0]:
        outcomes.append(die_after(len(outcomes)))
    assert set(outcomes) == {(True, 0), (True, 10), (False, 10)}


@on_azure
@pytest.mark.parametrize("step", ["GET", "comp=block&", "comp=blocklist", "comp=batch|DELETE"])
def test_a_rival_may_finish_a_move_on_azure_at_any_step(server, proxy, store, monkeypatch, step):
    monkeypatch.setattr(objects, "_UPLOAD_PIECE_BYTES", 4)
    stage(store, "staging/a")
    rivals = [open_store(store.location, server.options)]

    def overtake(request):
        if any(each in f"{request.method} {request.path}" for each in step.split("|")) and rivals:
            with closing(rivals.pop()) as rival:
                rival.move("staging/a", "data/b")

    proxy.answer = overtake
    store.move("staging/a", "data/b")
    assert (rivals, store.files("staging"), store.read("data/b")) == ([], [], DATA)


@pytest.mark.parametrize(
    "answer", [error(200, "ServiceUnavailable"), Answer(200, b"  ")], ids=["error", "blank"]
)
def test_a_copy_that_fails_after_its_200_keeps_its_source(proxy, store, answer):
    stage(store, "staging/a")
    proxy.answer = lambda request: answer if "x-amz-copy-source" in request.headers else None
    with pytest.raises(Outage, match=r"accepted a copy to .*data/b, but did not make it"):
        store.move("staging/a", "data/b")
    assert store.read("staging/a") == DATA


def test_an_upload_that_fails_after_its_200_is_not_staged(proxy, store):
    def is_completion(request):
        return request.method == "POST" and "uploadId" in request.path

    proxy.answer = lambda request: error(200, code) if is_completion(request) else None
    for code in ("InternalError", "ServiceUnavailable"):  # noqa: B007 - the proxy reads it.
        with pytest.raises(Outage):
            stage(store, "staging/a", bytes(9 * 2**20))


def test_a_topic_named_like_an_error_is_not_taken_for_one(store):
    data = bytes(9 * 2**20)
    stage(store, "InternalErrors/staging/a", data)
    store.move("InternalErrors/staging/a", "InternalErrors/data/b")
    assert store.files("InternalErrors") == ["InternalErrors/data/b"]


def test_a_conflict_is_not_taken_for_a_file_that_exists(proxy, store):
    conflict = error(409, "ConditionalRequestConflict")
    proxy.answer = lambda request: conflict if request.method == "PUT" else None
    with pytest.raises(Outage, match="yet has no such file"):
        store.create("a", DATA, "")

    conflicts = [conflict]
    proxy.answer = lambda request: conflicts.pop() if conflicts else None
    assert store.create("a", DATA, "")
    assert store.read("a") == DATA


@on_both
def test_a_create_whose_answer_is_lost_meets_its_own_file(server, proxy, monkeypatch):
    monkeypatch.setitem(client._RETRIES, "max_retries", 1)
    store, losses = open_store(server.new_url(), server.options_at(proxy.endpoint)), [Answer(503)]
    proxy.answer = lambda request: losses.pop() if losses and proxy.forward(request) else None
    assert (store.create("a", DATA, ""), store.read("a")) == (False, DATA)


@on_both
def test_a_missing_bucket_is_not_a_missing_file_or_an_empty_folder(server):
    store = open_store(server.new_url().replace("headrace", "misspelt"), server.options)
    for call in (
        store.exists,
        store.read,
        store.open,
        store.files,
        store.folders,
        lambda a: store.move(a, "b"),
    ):
        with pytest.raises(Outage, match="the bucket does not exist"):
            call("a")


@on_both
@pytest.mark.parametrize("listings_work", [False, True])
def test_a_gateways_404_is_not_a_missing_file(proxy, store, listings_work):
    stage(store, "staging/a")
    proxy.answer = lambda request: (
        None if listings_work and "prefix=" in request.path else Answer(404, b"no route")
    )
    for call in (store.exists, store.read, store.open, lambda path: store.move(path, "data/b")):
        with pytest.raises(Outage):
            call("staging/a")
    if listings_work:
        assert not store.exists("staging/other")


@pytest.mark.parametrize("length_is_true", [False, True])
def test_a_short_read_is_not_the_end_of_the_file(proxy, store, length_is_true):
    def empty(request):
        answer = proxy.forward(request)
        return Answer(answer.status, b"", answer.headers | ({"content-length": 0} if length_is_true else {}))

    stage(store, "a")
    file = store.open("a")
    proxy.answer = empty
    with pytest.raises(Outage):
        file.read()


@on_both
def test_a_listing_is_whole_or_fails(proxy, store):
    paths = [f"a/{number}" for number in range(3)]
    for path in paths:
        stage(store, path)

    def cut(request):
        body = proxy.forward(request).body
        return Answer(200, body[: body.index(b"a/2")])

    assert store.files("a") == paths
    proxy.answer = cut
    for listing in (store.files, store.folders):
        with pytest.raises(Outage):
            listing("a")


def test_a_listing_goes_on_past_its_first_page(gcs):
    """On the stand-in, whose requests are not signed, so that the proxy can shorten the pages."""
    store, translate = open_store(gcs.new_url(), gcs.options), gcs.answer
    for name in "abc":
        store.create(f"top/{name}/file", DATA, "")

    def short_pages(request):
        request.path += "&max-keys=1"
        return translate(request)

    gcs.answer = short_pages
    assert (len(store.files("top")), store.folders("top")) == (3, ["a", "b", "c"])


def test_a_listing_that_is_wrongly_empty_loses_no_shard(server, proxy):
    """obstore reads any XML that comes with a 200 as a listing."""
    url = server.new_url()
    with closing(pinned_writer(url, output={"options": server.options_at(proxy.endpoint)})) as writer:
        pending = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(10)))
        following = fill(pending.roll(), decoded(range(10, 20)))
        following.roll()
        listings = [error(200, "InternalError")]
        proxy.answer = lambda request: (
            listings.pop() if listings and "prefix=" in request.path and "_staging" in request.path else None
        )
        writer.log(0).commit(pending)
        writer.log(0).commit(following)
    assert (listings, verify(open_store(f"{url}/{TOPIC}", server.options)).records) == ([], 20)


def commit_after(server, proxy, act):
    """`act` gets the dataset's store once the entry exists, just before its writer publishes it."""
    url = server.new_url()
    store, acts = open_store(f"{url}/{TOPIC}", server.options), [act]

    def answer(request):
        if acts and "prefix=" in request.path and "_staging" in request.path:
            acts.pop()(store)

    with closing(pinned_writer(url, output={"options": server.options_at(proxy.endpoint)})) as writer:
        write(writer, decoded(range(10)))
        pending = fill(writer.begin(writer.log(0).recover(FACTS)), decoded(range(10, 25)))
        pending.roll()
        proxy.answer = answer
        try:
            writer.log(0).commit(pending)
        finally:
            assert (acts, writer.log(0).recover(FACTS).next_offset) == ([], 25)
    return store


def test_a_writer_says_so_if_the_store_drops_a_file_that_it_accepted(server, proxy):
    with pytest.raises(HeadraceError, match=r"store has lost .* 15 records of data/00000-0000000003"):
        commit_after(server, proxy, lambda store: store.delete(*store.files("_staging")))


@pytest.mark.parametrize(
    "change", [Changer.view, lambda changer: compact(changer, 2**20)], ids=["moved", "merged"]
)
def test_a_file_that_a_change_has_taken_first_is_not_lost(server, proxy, change):
    assert verify(commit_after(server, proxy, lambda store: change(Changer(store)))).records == 25
