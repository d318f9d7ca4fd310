"""What the dataset's JSON files have in common: a format version, and being created exactly once."""

from typing import TypeVar

import msgspec

from headrace.errors import DamagedFile, HeadraceError
from headrace.shards.stores.store import Store
from headrace.text import printable

FORMAT = 1
"""What is written, so that the first release can still open a dataset that needs no more."""
NEWEST_FORMAT = REWIND_FORMAT = CHANGES_FORMAT = 2
"""For a dataset that the first release would misread, or would wrongly extend."""


class Document(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT


D = TypeVar("D", bound=Document)


class NewerFormat(HeadraceError):
    """A file that a later release wrote."""


def read_document(store: Store, path: str, kind: type[D]) -> D:
    """Raises FileNotFoundError."""
    data = store.read(path)
    try:
        if (version := msgspec.json.decode(data, type=Document).format) > NEWEST_FORMAT:
            raise NewerFormat(
                f"{store.location}/{path} has format {version}, and this Headrace reads up to format "
                f"{NEWEST_FORMAT}. Upgrade Headrace"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFile(f"{store.location}/{path} is damaged: {printable(str(error))}") from None


def create_document(store: Store, path: str, document: Document, scratch: str) -> bool:
    return store.create(path, msgspec.json.encode(document) + b"\n", scratch)
