"""The names of a dataset's files. Numbers are padded with zeros, so that names sort."""

import re
import uuid
from collections.abc import Iterable

DATA = "data"
DEAD_LETTERS = "dead-letters"
FEATURES = "_features"
LOG = "_log"
BEGUN = "_begun.json"
CHANGES = "_changes"
CHANGES_SUMMARIES = "_summaries/changes"
RETIRED = "_retired"

REPLAYED = 99_999
"""The partition under which replayed rows are listed, and joined. It sorts after all of Kafka's."""
FOR_CHANGES = -1
"""In place of a partition, for the files that a change stages."""

_NUMBERED_JSON = re.compile(r"(\d+)\.json")
_STAGED = re.compile(r"(\d+)-[0-9a-f]{32}\.tmp")
_PUBLISHED = re.compile(r"(?:(\d{5})-(\d{10})|change-(\d{10})-\d+)\.(?:tfrecord(?:\.gz|\.zz)?|parquet|jsonl)")
_SUMMARY = re.compile(r"\d+-(\d+)\.json")


def features_file(number: int) -> str:
    return f"{FEATURES}/{number:05}.json"


def time_types_file(number: int) -> str:
    return f"{FEATURES}/{number:05}-times.json"


def log_folder(partition: int) -> str:
    return f"{LOG}/{partition:05}"


def entry(partition: int, seq: int) -> str:
    return f"{log_folder(partition)}/{seq:010}.json"


def summaries_folder(partition: int) -> str:
    return f"_summaries/{partition:05}"


def summary(partition: int, seqs: range) -> str:
    return f"{summaries_folder(partition)}/{seqs[0]:010}-{seqs[-1]:010}.json"


def staging_folder(partition: int) -> str:
    return "_staging/changes" if partition == FOR_CHANGES else f"_staging/{partition:05}"


def new_staged(partition: int, seq: int) -> str:
    """A name that nobody else has. Publishing entry `seq` deletes it, unless the entry names it."""
    return f"{staging_folder(partition)}/{seq:010}-{uuid.uuid4().hex}.tmp"


def shard(folders: list[str], partition: int, seq: int, suffix: str) -> str:
    return "/".join([DATA, *folders, f"{partition:05}-{seq:010}{suffix}"])


def dead_letters(partition: int, seq: int) -> str:
    return f"{DEAD_LETTERS}/{partition:05}-{seq:010}.jsonl"


def change(number: int) -> str:
    return f"{CHANGES}/{number:010}.json"


def change_finished(number: int) -> str:
    return f"{CHANGES}/{number:010}-finished.json"


def changes_summary(number: int) -> str:
    return f"{CHANGES_SUMMARIES}/{number:010}.json"


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def added_beside(path: str, number: int, index: int) -> str:
    """The name of a change's file, with the folder and the suffix of another."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/change-{number:010}-{index:05}.{name.partition('.')[2]}"


def retired(path: str) -> str:
    return f"{RETIRED}/{path}"


def committed_by(path: str) -> tuple[int, int] | None:
    """The partition and the entry that a file's name gives, or FOR_CHANGES and a change's number."""
    if (match := _PUBLISHED.fullmatch(path.rpartition("/")[2])) is None:
        return None
    return (FOR_CHANGES, int(match[3])) if match[3] else (int(match[1]), int(match[2]))


def is_from_change(path: str) -> bool:
    return path.rpartition("/")[2].startswith("change-")


def json_numbers(paths: Iterable[str]) -> list[int]:
    """The numbers of features files, entries or changes."""
    return sorted(_numbers(_NUMBERED_JSON, paths).values())


def staged_seqs(paths: list[str]) -> dict[str, int]:
    return _numbers(_STAGED, paths)


def summary_last_seqs(paths: list[str]) -> list[int]:
    return sorted(_numbers(_SUMMARY, paths).values())


def _numbers(pattern: re.Pattern[str], paths: Iterable[str]) -> dict[str, int]:
    """Other programs leave files too, such as .DS_Store and .nfs0001. They are passed over."""
    return {path: int(match[1]) for path in paths if (match := pattern.fullmatch(path.rpartition("/")[2]))}
