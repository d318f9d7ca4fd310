"""Chooses the store for a path or a URL."""

import os
from collections.abc import Mapping
from pathlib import Path

from headrace.errors import ConfigError
from headrace.shards.stores.local import LocalStore
from headrace.shards.stores.store import Store
from headrace.text import printable

Location = str | os.PathLike[str]

_SCHEMES = ("s3", "gs", "az")


def open_store(
    location: Location, options: Mapping[str, str] | None = None, spool_dir: Path | None = None
) -> Store:
    scheme, is_url, rest = os.fspath(location).partition("://")
    if not is_url:
        return LocalStore(Path(location))
    if scheme not in _SCHEMES:
        raise ConfigError(f"use a folder, s3://, gs:// or az://, not {printable(scheme)}://")
    if ":" in rest.partition("/")[0]:  # A port or a password, so the URL is not shown.
        raise ConfigError(f"use {scheme}://bucket/prefix, and give the endpoint and the keys as options")
    from headrace.shards.stores.objects import ObjectStore  # obstore is loaded only where it is used.

    return ObjectStore(os.fspath(location), options or {}, spool_dir)
