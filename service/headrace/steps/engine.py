"""DuckDB, set up so that a query reaches nothing but the rows that it is given."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from headrace.config.values import MIB
from headrace.text import printable

Connection = duckdb.DuckDBPyConnection

_ROW_STEPS_BYTES = 256 * MIB
_SETTINGS: dict[str, Any] = {
    "threads": 1,  # To use more cores, run more replicas.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # It has no tables to damage, and a row that trips a fault in DuckDB must not end every other query.
    "disable_database_invalidation": True,
}


def connect() -> Connection:
    """A connection for one thread at a time, with views of its own."""
    connection = _shared_database(os.getpid()).cursor()
    connection.execute("SET errors_as_json = true")
    # Each query is planned anew, and is too simple to gain from it.
    connection.execute("PRAGMA disable_optimizer")
    return connection


@contextmanager
def spilling_connection(memory_limit_bytes: int, parent: Path | None = None) -> Iterator[Connection]:
    """A database of its own. What does not fit in memory goes to a temporary folder, inside `parent`."""
    with (
        tempfile.TemporaryDirectory(prefix="headrace-", dir=parent) as folder,
        closing(_open_database(memory_limit_bytes, folder)) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        yield database


@cache
def _shared_database(_process: int) -> Connection:
    """A forked process must not use its parent's."""
    return _open_database(_ROW_STEPS_BYTES, spill_folder="")


def _open_database(memory_limit_bytes: int, spill_folder: str) -> Connection:
    limits = {"memory_limit": f"{memory_limit_bytes}B", "temp_directory": spill_folder}
    database = duckdb.connect(config=_SETTINGS | limits)
    # Otherwise both follow the machine's locale.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    database.execute("SET GLOBAL enable_external_access = false")  # Last, since it locks temp_directory.
    return database


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Rows:
    """Register it once, and give it other Arrow rows before each query. Registering takes longer than one."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __arrow_c_schema__(self) -> Any:
        return self.rows.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.rows.__arrow_c_stream__(requested_schema)


class Complaint(NamedTuple):
    """What DuckDB says of a query. It may quote the rows."""

    text: str
    position: int | None
    """In the query."""

    @classmethod
    def of(cls, error: duckdb.Error) -> "Complaint":
        """Errors of the Python binding's own are not JSON."""
        try:
            fields = json.loads(str(error)[str(error).index("{") :])
        except ValueError:
            fields = {}
        first_line = str(fields.get("exception_message", error)).partition("\n\t")[0]
        position = fields.get("position")
        return cls(printable(" ".join(first_line.split())), None if position is None else int(position))
