"""The HTTP port: metrics, probes and the status page. Each client has a thread, and none touches the loop."""

import json
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from prometheus_client.exposition import choose_encoder

from headrace.config import HttpConfig
from headrace.errors import HeadraceError
from headrace.monitor.exit import ExitNotice
from headrace.monitor.monitor import Monitor
from headrace.monitor.page import CONTENT_POLICY, PAGE

logger = logging.getLogger(__name__)

_CLIENT_TIMEOUT_SECONDS = 10
_SHUTDOWN_CHECK_SECONDS = 0.1
_PLAIN_TEXT = "text/plain; charset=utf-8"
_JSON = "application/json"
_EVENT_STREAM = "text/event-stream"


@contextmanager
def serve(monitor: Monitor, config: HttpConfig) -> Iterator[str]:
    """Serve on a background thread, and yield the status page's URL. Open pages learn how the block ended."""
    try:
        server = _Server(monitor, config)
    except (OSError, UnicodeError) as error:
        raise HeadraceError(
            f"cannot listen on {config.host} port {config.port}: {getattr(error, 'strerror', error)}; "
            "change http.host or http.port (0 picks a free port)"
        ) from None
    with server:
        Thread(target=server.serve_forever, args=[_SHUTDOWN_CHECK_SECONDS], name="http", daemon=True).start()
        failure = None
        try:
            logger.info("Status page at %s", server.url)
            yield server.url
        except Exception as error:
            failure = error
            raise
        finally:
            server.exit_notice.send(monitor.exit_notice(failure))
            server.shutdown()


class _Server(ThreadingTCPServer):
    """Not http.server's own class, which looks up the host's name and so can hang on DNS."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, monitor: Monitor, config: HttpConfig) -> None:
        self.monitor, self.exit_notice = monitor, ExitNotice()
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = min(found)  # IPv4, where the host has both.
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            logger.exception("Could not answer an HTTP request")


class _Response(NamedTuple):
    status: HTTPStatus
    content_type: str
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _CLIENT_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        response = self._send_headers()
        if response.content_type == _EVENT_STREAM:
            self.server.exit_notice.listen(self.client_address[0], self.wfile.write)
        else:
            self.wfile.write(response.body)

    def do_HEAD(self) -> None:
        self._send_headers()

    def version_string(self) -> str:
        return "headrace"

    def log_message(self, format: str, *args: Any) -> None:
        """Probes and scrapes would drown the log."""

    def _send_headers(self) -> _Response:
        response = self._response()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        if response.content_type != _EVENT_STREAM:
            self.send_header("Content-Length", str(len(response.body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", CONTENT_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        return response

    def _response(self) -> _Response:
        monitor, accepted = self.server.monitor, self.headers.get("Accept", "")
        path, _, query = self.path.partition("?")
        match path:
            case "/metrics":
                encode, content_type = choose_encoder(accepted)
                return _Response(HTTPStatus.OK, content_type, encode(monitor.registry))
            case "/healthz":
                return _probe(monitor.why_not_live())
            case "/readyz":
                return _probe(monitor.why_not_ready())
            case "/features":
                if body := monitor.features_json(dict(parse_qsl(query)).get("dataset", "")):
                    return _Response(HTTPStatus.OK, _JSON, body)
                return _Response(HTTPStatus.NOT_FOUND, _PLAIN_TEXT, b"no such dataset has features\n")
            case "/exit":
                return _Response(HTTPStatus.OK, _EVENT_STREAM, b"")
            case "/" if accepted == _JSON:  # The page, asking for its figures.
                return _Response(HTTPStatus.OK, accepted, json.dumps(monitor.status()).encode())
            case "/":
                return _Response(HTTPStatus.OK, "text/html; charset=utf-8", PAGE)
        return _Response(HTTPStatus.NOT_FOUND, _PLAIN_TEXT, b"try /, /metrics, /healthz or /readyz\n")


def _probe(failure: str | None) -> _Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if failure else HTTPStatus.OK
    return _Response(status, _PLAIN_TEXT, f"{failure or 'ok'}\n".encode())
