"""A schema registry inside this process, with the part of Confluent's API that serializers use.

It checks no compatibility and has no Protobuf compiler: a schema is served as it was registered.
confluent-kafka registers Protobuf as a serialized descriptor, which is what `format=serialized` asks for.
"""

import json
import threading
import uuid
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

Json = dict[str, Any]

_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA = 40401, 40402, 40403
_SHUTDOWN_POLL_SECONDS = 0.02


class Request(NamedTuple):
    method: str
    target: str
    authorization: str | None
    body: bytes


class _NotFound(Exception):
    def __init__(self, what: str, error_code: int) -> None:
        self.body = {"error_code": error_code, "message": f"{what} not found"}


class EmbeddedRegistry:
    def __init__(self) -> None:
        self._schemas: list[Json] = []
        self._subjects: dict[str, list[int]] = {}
        self._lock = threading.Lock()
        self._server = self._listen()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(
            target=self._server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True
        ).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def properties(self) -> dict[str, str]:
        """The `schema_registry` section of a config."""
        return {"url": self.url}

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def register(
        self, subject: str, schema: str, schema_type: str = "AVRO", references: list[Json] | None = None
    ) -> int:
        """Return the schema's id. A reference has the keys name, subject and version."""
        content = _content({"schema": schema, "schemaType": schema_type, "references": references})
        with self._lock:
            if content not in self._schemas:
                self._schemas.append(content)
            schema_id = self._schemas.index(content) + 1
            if schema_id not in self._subjects.setdefault(subject, []):
                self._subjects[subject].append(schema_id)
        return schema_id

    def guid(self, schema_id: int) -> uuid.UUID:
        return uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(self._schemas[schema_id - 1]))

    def respond(self, request: Request) -> tuple[int, Any] | None:
        """Return an HTTP status and a JSON body, or None to close the connection without an answer."""
        path = [unquote(part) for part in urlsplit(request.target).path.strip("/").split("/")]
        try:
            found = (
                self._post(path, json.loads(request.body)) if request.method == "POST" else self._get(path)
            )
        except _NotFound as error:
            return HTTPStatus.NOT_FOUND, error.body
        except (ValueError, KeyError, TypeError):
            return HTTPStatus.UNPROCESSABLE_ENTITY, {"error_code": 42201, "message": "Invalid request"}
        return HTTPStatus.OK, found

    def _listen(self) -> ThreadingHTTPServer:
        return ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"registry": self}))

    def _get(self, path: list[str]) -> Any:
        match path:
            case ["schemas", "types"]:
                return ["AVRO", "JSON", "PROTOBUF"]
            case ["schemas", "ids", schema_id]:
                return self._schema(int(schema_id))
            case ["schemas", "guids", guid]:
                ids = range(1, len(self._schemas) + 1)
                return self._schema(next((each for each in ids if str(self.guid(each)) == guid), 0))
            case ["subjects"]:
                return sorted(self._subjects)
            case ["subjects", subject, "versions"]:
                return list(range(1, len(self._ids(subject)) + 1))
            case ["subjects", subject, "versions", version]:
                is_latest = version in ("latest", "-1")
                return self._version(subject, len(self._ids(subject)) if is_latest else int(version))
        raise _NotFound("Path", HTTPStatus.NOT_FOUND)

    def _post(self, path: list[str], body: Json) -> Json:
        content = _content(body)
        match path:
            case ["subjects", subject, "versions"]:
                self.register(subject, content["schema"], content["schemaType"], content["references"])
                return self._look_up(subject, content)
            case ["subjects", subject]:
                return self._look_up(subject, content)
        raise _NotFound("Path", HTTPStatus.NOT_FOUND)

    def _look_up(self, subject: str, content: Json) -> Json:
        for version, schema_id in enumerate(self._ids(subject), 1):
            if self._schemas[schema_id - 1] == content:
                return self._version(subject, version)
        raise _NotFound("Schema", _NO_SCHEMA)

    def _ids(self, subject: str) -> list[int]:
        if subject not in self._subjects:
            raise _NotFound(f"Subject {subject!r}", _NO_SUBJECT)
        return self._subjects[subject]

    def _version(self, subject: str, version: int) -> Json:
        ids = self._ids(subject)
        if not 1 <= version <= len(ids):
            raise _NotFound(f"Version {version}", _NO_VERSION)
        return {"subject": subject, "version": version, **self._schema(ids[version - 1])}

    def _schema(self, schema_id: int) -> Json:
        if not 1 <= schema_id <= len(self._schemas):
            raise _NotFound("Schema", _NO_SCHEMA)
        return {"id": schema_id, "guid": str(self.guid(schema_id)), **self._schemas[schema_id - 1]}


def _content(body: Json) -> Json:
    return {
        "schema": body["schema"],
        "schemaType": body.get("schemaType") or "AVRO",
        "references": body.get("references") or [],
    }


class _Handler(BaseHTTPRequestHandler):
    registry: EmbeddedRegistry

    def do_GET(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self.registry.respond(
            Request(self.command, self.path, self.headers["Authorization"], sent)
        )
        if response is not None:
            status, body = response[0], json.dumps(response[1]).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def handle(self) -> None:
        with suppress(OSError):  # A client that has gone away.
            super().handle()

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
