"""Remembers which topics a glob matched when it was first run. Only those start at `latest`.

It is in the store, so that a topic which appears while the service is down loses no message either, and
so that it does not matter which replica opens a topic first.
"""

import hashlib
import uuid
from collections.abc import Iterable
from contextlib import closing

from headrace.config import OutputConfig
from headrace.shards.log.document import Document, create_document, read_document
from headrace.shards.stores.location import open_store


class _FirstMatches(Document, frozen=True, kw_only=True):
    glob: str
    topics: list[str]


def first_matches(output: OutputConfig, glob: str, matches: Iterable[str]) -> list[str]:
    """The stored topics, which are `matches` if no replica has stored any before. It blocks."""
    path = f"_glob-{hashlib.sha256(glob.encode()).hexdigest()[:12]}.json"
    with closing(open_store(output.path, output.options)) as store:
        if not store.exists(path):
            document = _FirstMatches(glob=glob, topics=sorted(matches))
            create_document(store, path, document, f"_glob-{uuid.uuid4().hex}.tmp")
        store.sync([path])
        return read_document(store, path, _FirstMatches).topics
