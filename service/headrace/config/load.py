"""Reads a config from a file or a dict, lays the environment over it, and words its mistakes."""

import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headrace.config.service import Config
from headrace.errors import ConfigError
from headrace.text import did_you_mean

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_ENV_PREFIX = "HEADRACE_"
_ENV_NESTING = "__"
_DOTTED_SECTIONS = ("kafka", "schema_registry")
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def load_config(source: ConfigSource) -> Config:
    """Relative paths start at the file, or at the working folder for a dict."""
    if isinstance(source, Mapping):
        name, folder, settings = "config", Path(), dict(source)
    else:
        name, folder, settings = str(source), Path(source).parent, _read_yaml(Path(source))
    try:
        return Config.model_validate(_with_environment(settings), context={"folder": folder})
    except ValidationError as error:
        raise ConfigError("\n".join(f"{name}: {_describe(each)}" for each in error.errors())) from None


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the models to read: YAML would make the password 0123 into 83."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own class attribute.
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}, position {error.position}: {error.reason}; save it as UTF-8") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected the keys kafka, output and topics")
    return settings


def _with_environment(settings: dict[str, Any]) -> dict[str, Any]:
    for name, value in sorted(os.environ.items()):
        path = name.removeprefix(_ENV_PREFIX).lower().split(_ENV_NESTING)
        # Kubernetes sets HEADRACE_PORT and the like for a Service of that name. None of those is nested.
        if name.startswith(_ENV_PREFIX) and (len(path) > 1 or path == ["shutdown_timeout"]):
            if path[0] in _DOTTED_SECTIONS:
                path[1] = path[1].replace("_", ".")
            settings = _with_value(settings, path, value)
    return settings


def _with_value(section: Any, path: list[str], value: str) -> Any:
    if not path:
        return value
    section = section if isinstance(section, Mapping) else {}
    key = next((key for key in section if _env_spelling(key) == _env_spelling(path[0])), path[0])
    return {**section, key: _with_value(section.get(key), path[1:], value)}


def _env_spelling(key: object) -> str:
    return re.sub(r"[.-]", "_", str(key)).lower()


def _describe(error: ErrorDetails) -> str:
    problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    match error["type"]:
        case "missing":
            problem = "this key is needed"
        case "model_type" | "dict_type":
            problem = "expected keys and values under it"
        case "string_pattern_mismatch":
            problem = "a split's name is up to 64 letters, digits, - and _"
        case "literal_error":
            problem += did_you_mean(str(error["input"]).lower(), re.findall(r"'([^']+)'", problem))
    key = ".".join(str(part) for part in error["loc"])
    return f"{key}: {problem}" if key else problem
