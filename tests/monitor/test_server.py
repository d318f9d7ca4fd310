import json
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest

from headrace.config import HttpConfig
from headrace.errors import HeadraceError, Outage
from headrace.monitor.server import serve
from tests.monitor.scene import Scene, get

BROWSER_CONNECTIONS = 6


@pytest.fixture
def scene():
    return Scene(kafka={"bootstrap.servers": "127.0.0.1:1", "max.poll.interval.ms": 60_000})


@pytest.fixture
def url(scene):
    with serve(scene.monitor, scene.config.http) as url:
        yield url


def probes(url):
    return get(url + "healthz")[0], get(url + "readyz")[0]


def test_ready_from_the_first_turn_until_shutdown_with_no_partition(scene, url):
    assert probes(url) == (200, 503)
    scene.monitor.turn()
    assert probes(url) == (200, 200)
    scene.monitor.stopping()
    scene.monitor.turn()
    assert probes(url) == (200, 503)


def test_liveness_follows_the_loop_and_not_the_broker(scene, url):
    scene.monitor.outage(Outage("broker", "refused"))
    scene.run(120)
    scene.now += 59
    assert probes(url) == (200, 200)
    scene.now += 2
    scene.monitor.outage(Outage("broker", "refused"))
    assert get(url + "healthz") == (503, "the consumer loop has not turned for 61 s\n")
    scene.monitor.turn()
    assert probes(url) == (200, 200)


def test_waiting_for_a_broker_at_start_up_is_live(scene, url):
    scene.now += 600
    scene.monitor.outage(Outage("broker", "refused"))
    assert probes(url) == (200, 503)


def test_routes(url):
    assert "headrace_build_info{" in get(url + "metrics?x=1")[1]
    assert get(url + "metrics", Accept="application/openmetrics-text; version=1.0.0")[1].endswith("# EOF\n")
    assert get(url)[1].startswith("<!doctype html>")
    assert get(url + "page.js")[0] == 404
    assert get(url + "features?dataset=vans")[0] == get(url + "features")[0] == 404


@pytest.mark.parametrize(
    ("error", "outcome", "cause"),
    [
        (None, "finished", ""),
        (HeadraceError("a\nb"), "failed", "a\nb"),
        (KeyError("Private"), "crashed", "KeyError"),
    ],
)
def test_a_few_listeners_of_each_client_learn_why_the_service_exits(scene, error, outcome, cause):
    with ExitStack() as cleanup:
        with suppress(HeadraceError, KeyError), serve(scene.monitor, scene.config.http) as url:
            streams = []
            while (stream := cleanup.enter_context(urlopen(url + "exit", timeout=60))).readline():
                streams.append(stream)
                assert len(streams) < BROWSER_CONNECTIONS
            scene.monitor.reached_end()
            if error:
                raise error
        notices = [json.loads(each.read().partition(b"data:")[2]) for each in streams]
    assert {(each["outcome"], each["cause"]) for each in notices} == {(outcome, cause)}


def test_slow_clients_hold_up_neither_the_loop_nor_probes_nor_shutdown(scene):
    with ExitStack() as clients:
        with serve(scene.monitor, scene.config.http) as url:
            for request in [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"] * 10:
                client = clients.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
                client.sendall(request)
            unfinished = clients.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
            unfinished.sendall(b"GET /readyz HTTP/1.1\r\n")
            scene.run(5, read=10)
            assert 'headrace_decoded_records_total{topic="cars"} 50.0' in get(url + "metrics")[1]
        # It is still being served, so nothing above waited for it to time out.
        unfinished.sendall(b"\r\n")
        assert unfinished.recv(12) == b"HTTP/1.0 200"


def test_a_port_in_use_is_named_with_the_remedy(scene, url):
    port = urlsplit(url).port
    expected = rf"cannot listen on 127.0.0.1 port {port}: Address already in use; change http.host or"
    with pytest.raises(HeadraceError, match=expected), serve(scene.monitor, HttpConfig(port=port)):
        pass


def test_the_port_is_free_again_at_once(scene):
    with serve(scene.monitor, scene.config.http) as url:
        get(url)
    with serve(scene.monitor, HttpConfig(port=urlsplit(url).port)) as again:
        assert get(again + "healthz") == (200, "ok\n")
