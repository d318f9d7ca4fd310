"""The types of config values, such as sizes, durations, paths and client properties."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from headrace.text import byte_size

MIB = 2**20
MAX_FILE_BYTES = 2 * MIB
"""The limit for a config, and for each file that it reads a value from: twice what Kubernetes can mount."""

SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d) ?")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        """Drop keys that have no value, so that they take their defaults.

        Pydantic reports each unknown key. Its value becomes the list of known keys, to suggest one from.
        """
        if not isinstance(given, Mapping):
            return {} if given is None else given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        unknown = {str(key): known for key in given if key not in known}
        return {key: value for key, value in given.items() if key in known and value is not None} | unknown


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Make a path absolute. A relative one starts at the config file's folder."""
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).absolute()


def _parse_duration(duration: Any) -> Any:
    if not isinstance(duration, str):
        return duration
    if not duration or _DURATION_PART.sub("", duration):
        raise ValueError(f"{duration!r} is not a duration such as 500ms, 30s, 5m or 1h30m")
    return sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in _DURATION_PART.findall(duration))


def _property_text(value: Any, info: ValidationInfo) -> Any:
    """Read `{file: path}`, the form for a mounted secret. Turn other values into the text clients expect."""
    if isinstance(value, Mapping):
        if set(value) != {"file"} or not isinstance(value["file"], str | os.PathLike):
            raise ValueError("expected a value, or {file: path}")
        return _read_value_file(resolve_path(Path(value["file"]), info))
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _read_value_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:  # Its own message shows a byte of the secret.
        raise ValueError(f"cannot read {path}: save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {byte_size(MAX_FILE_BYTES)} for a value")
    return text.rstrip("\r\n")


def _resolve_certificate_paths(properties: dict[str, str], info: ValidationInfo) -> dict[str, str]:
    def is_path(key: str, value: str) -> bool:
        return key.endswith(".location") and value != "probe"  # librdkafka's word for the system's store.

    return {
        key: str(resolve_path(Path(value), info)) if is_path(key, value) else value
        for key, value in properties.items()
    }


def as_list(value: Any) -> Any:
    """Accept a single item in place of a list."""
    return value if isinstance(value, list | tuple) else [value]


ConfigPath = Annotated[Path, AfterValidator(resolve_path)]
Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]
SecondsOrZero = Annotated[float, BeforeValidator(_parse_duration), Field(ge=0)]
Size = Annotated[ByteSize, Field(gt=0)]
Text = Annotated[str, BeforeValidator(_property_text)]
Properties = Annotated[dict[str, Text], AfterValidator(_resolve_certificate_paths)]
"""Settings that pass through to a client. They may hold secrets, so they are never shown."""
