"""The names of a dataset's files. Numbers are padded with zeros, so that names sort."""

import re
import uuid

DATA = "data"
DEAD_LETTERS = "dead-letters"
FEATURES = "_features"
LOG = "_log"
BEGUN = "_begun.json"

_NUMBERED_JSON = re.compile(r"(\d+)\.json")
_STAGED = re.compile(r"(\d+)-[0-9a-f]{32}\.tmp")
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
    return f"_staging/{partition:05}"


def new_staged(partition: int, seq: int) -> str:
    """A name that nobody else has. Publishing entry `seq` deletes it, unless the entry names it."""
    return f"{staging_folder(partition)}/{seq:010}-{uuid.uuid4().hex}.tmp"


def shard(folders: list[str], partition: int, seq: int, suffix: str) -> str:
    return "/".join([DATA, *folders, f"{partition:05}-{seq:010}{suffix}"])


def dead_letters(partition: int, seq: int) -> str:
    return f"{DEAD_LETTERS}/{partition:05}-{seq:010}.jsonl"


def json_numbers(paths: list[str]) -> list[int]:
    """The numbers of features files or of entries."""
    return sorted(_numbers(_NUMBERED_JSON, paths).values())


def staged_seqs(paths: list[str]) -> dict[str, int]:
    return _numbers(_STAGED, paths)


def summary_last_seqs(paths: list[str]) -> list[int]:
    return sorted(_numbers(_SUMMARY, paths).values())


def _numbers(pattern: re.Pattern[str], paths: list[str]) -> dict[str, int]:
    """Other programs leave files too, such as .DS_Store and .nfs0001. They are passed over."""
    return {path: int(match[1]) for path in paths if (match := pattern.fullmatch(path.rpartition("/")[2]))}
