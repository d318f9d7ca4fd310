"""Reads a config from a YAML file or a dict, applies environment variables, and explains any errors."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headrace.config.service import Config, topics_by_name
from headrace.config.values import MAX_FILE_BYTES, MIB
from headrace.errors import ConfigError
from headrace.text import byte_size, did_you_mean

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_ENV_PREFIX = "HEADRACE_"
_ENV_NESTING = "__"
_DOTTED_SECTIONS = ("kafka", "schema_registry")
_WILDCARD = re.compile(r"([*?]|\[[^]]*\])")
_MAX_ERRORS_SHOWN = 1000
_UNQUOTED_STAR = 'YAML takes a leading * for an alias. Put a glob or a value in quotes, as in "*.orders"'

# These limits keep a wrong file from taking all the time or memory there is.
# Keys go 7 deep. The rest is room for `<<` merges, each of which counts as a level.
_MAX_DEPTH = 100
_MAX_EXPANDED_BYTES = 16 * MIB
_BYTES_PER_NODE = 8  # Added to the length of its text, so that empty values count too.
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


def load_config(source: ConfigSource) -> Config:
    """Raises ConfigError. Relative paths start at the file's folder, or at the working folder for a dict."""
    if isinstance(source, Mapping):
        return config_from(dict(source), "config", Path())
    return config_from(_read_yaml(Path(source)), str(source), Path(source).parent)


def config_from(settings: dict[str, Any], name: str, folder: Path, fixed: str | None = None) -> Config:
    """Errors start with `name`, and relative paths at `folder`. No variable changes the section `fixed`."""
    if "topics" in settings:  # So that a variable for one topic of a list does not replace the list.
        settings["topics"] = topics_by_name(settings["topics"])
    variables = {variable: path for variable, path in _env_variables().items() if path[0] != fixed}
    settings = _with_variables(settings, variables)
    try:
        return Config.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        # Unknown keys come first, because a misspelt one is often why another is missing.
        errors = sorted(error.errors(include_url=False), key=lambda each: each["type"] != "extra_forbidden")
        lines = [f"{name}: {_describe_error(each, variables)}" for each in errors[:_MAX_ERRORS_SHOWN]]
        if len(errors) > _MAX_ERRORS_SHOWN:
            lines.append(f"{name}: and {len(errors) - _MAX_ERRORS_SHOWN:,} more")
        raise ConfigError("\n".join(lines)) from None


def variable_names(*sections: str) -> list[str]:
    """The environment variables that set a key in one of these sections."""
    return [name for name, path in _env_variables().items() if path[0] in sections]


def _env_variables() -> dict[str, list[str]]:
    """Return the environment variables that set a config key, each with the path to that key."""
    variables = {}
    for name in sorted(os.environ):
        path = name.removeprefix(_ENV_PREFIX).lower().split(_ENV_NESTING)
        # Kubernetes sets HEADRACE_PORT and the like for a Service of that name. None of those is nested.
        if name.startswith(_ENV_PREFIX) and (len(path) > 1 or path == ["shutdown_timeout"]):
            if path[0] in _DOTTED_SECTIONS:
                path[1] = path[1].replace("_", ".")
            variables[name] = path
    return variables


def _with_variables(settings: dict[str, Any], variables: Mapping[str, list[str]]) -> dict[str, Any]:
    """A variable for one topic of a glob gives it an entry of its own, copied from the glob's."""
    entries = list(map(str, topics)) if isinstance(topics := settings.get("topics"), Mapping) else []
    within_globs = []
    for variable, path in variables.items():
        if path[0] == "topics" and (entry := _entry_named(path[1], entries)):
            path[1] = entry
        elif path[0] == "topics" and (glob := _glob_over(path[1], entries)):
            path[1] = _narrowed(glob, path[1])
            within_globs.append((glob, path, os.environ[variable]))
            continue
        settings = _with_value(settings, path, os.environ[variable])
    for glob, path, value in within_globs:
        topics = {
            path[1]: settings["topics"][glob],
            **settings["topics"],
        }  # The first glob that matches wins.
        settings = _with_value(settings | {"topics": topics}, path, value)
    return settings


def _entry_named(name: str, entries: list[str]) -> str | None:
    """A variable's name cannot hold a wildcard, so `shop.*` goes by `shop`, unless a topic does."""
    exact = (each for each in entries if _env_name(each) == _env_name(name))
    globs = (each for each in entries if _WILDCARD.search(each))
    words = (each for each in globs if _words(_env_name(_WILDCARD.sub("_", each))) == _words(name))
    return next(chain(exact, words), None)


def _words(name: str) -> list[str]:
    return [word for word in name.split("_") if word]


def _glob_over(name: str, entries: list[str]) -> str | None:
    """The first glob that matches a topic whose name a variable would write in this way."""
    for glob in filter(_WILDCARD.search, entries):
        pieces = (piece if _WILDCARD.match(piece) else _env_name(piece) for piece in _WILDCARD.split(glob))
        if fnmatchcase(name, "".join(pieces).lower()):
            return glob
    return None


def _narrowed(glob: str, name: str) -> str:
    """A glob for only that topic, since a variable does not say whether each `_` is a dot or a hyphen."""
    prefix, *_, suffix = _WILDCARD.split(glob)
    middle = name[len(prefix) : len(name) - len(suffix)].replace("_", "[._-]")
    narrowed = f"{prefix}{middle}{suffix}"
    # Without a wildcard it would be an exact name, and the topic would have to exist at start-up.
    return narrowed if _WILDCARD.search(narrowed) else f"{narrowed[:-1]}[{narrowed[-1]}]"


def _with_value(section: Any, path: list[str], value: str) -> Any:
    """Return a copy of `section` with the key at `path` set to `value`."""
    if not path:
        return value
    section = section if isinstance(section, Mapping) else {}
    key = next((key for key in section if _env_name(key) == _env_name(path[0])), path[0])
    return {**section, key: _with_value(section.get(key), path[1:], value)}


def _env_name(key: object) -> str:
    return re.sub(r"[.-]", "_", str(key)).lower()


def _describe_error(error: ErrorDetails, variables: Mapping[str, list[str]]) -> str:
    location = error["loc"]
    problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    match error["type"]:
        case "extra_forbidden":
            location, problem = location[:-1], _describe_unknown_key(error, variables)
        case "missing":
            problem = "this key is needed"
        case "model_type" | "dict_type":
            problem = "expected keys and values under it"
            if isinstance(error["input"], str) and ":\N{NO-BREAK SPACE}" in error["input"]:
                problem += "; a colon there is followed by a no-break space, and needs a plain one"
        case "string_pattern_mismatch":
            problem = "a split's name is up to 64 letters, digits, - and _"
        case "literal_error":
            problem += did_you_mean(str(error["input"]).lower(), re.findall(r"'([^']+)'", problem))
    key = ".".join(str(part) for part in location)
    return f"{key}: {problem}" if key else problem


def _describe_unknown_key(error: ErrorDetails, variables: Mapping[str, list[str]]) -> str:
    key, known = str(error["loc"][-1]), error["input"]
    location = list(map(_env_name, error["loc"]))
    setters = [
        name for name, path in variables.items() if list(map(_env_name, path[: len(location)])) == location
    ]
    origin = f" (from {', '.join(setters)})" if setters else ""
    return f"unknown key {key!r}{origin}" + (
        did_you_mean(key, known) or f"; the keys here are {', '.join(known)}"
    )


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over the limit of {byte_size(MAX_FILE_BYTES)} for a config")
        settings = yaml.load(data, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_alias = "alias" in (error.context or "") or "undefined alias" in (error.problem or "")
        raise ConfigError(f"{path}{line}: {_UNQUOTED_STAR if is_alias else error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}, position {error.position}: {error.reason}; save it as UTF-8") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected the keys kafka, output and topics")
    return settings


class _NodeSize(NamedTuple):
    """The depth and size that a YAML node would have with its aliases expanded."""

    depth: int
    size_bytes: int


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to parse. YAML would turn the password 0123 into 83."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own class attribute.
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._depth = 0
        self._sizes: dict[yaml.Node, _NodeSize] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._check_size(_NodeSize(1, 0), event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            _check_keys_are_unique(node)
            self._sizes[node] = self._measure(node)
        elif node not in self._sizes:
            raise _yaml_error("an alias is inside the value that it names", event.start_mark)
        self._check_size(self._sizes[node], event.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # What PyYAML raises for `!!int x` and the like.
            raise _yaml_error("the value does not fit its tag", node.start_mark) from None

    def _measure(self, node: yaml.Node) -> _NodeSize:
        if isinstance(node, yaml.ScalarNode):
            return _NodeSize(1, _BYTES_PER_NODE + len(node.value))
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        sizes = [self._sizes[child] for child in children]
        return _NodeSize(
            1 + max((each.depth for each in sizes), default=0),
            _BYTES_PER_NODE + sum(each.size_bytes for each in sizes),
        )

    def _check_size(self, size: _NodeSize, mark: Any) -> None:
        if self._depth + size.depth > _MAX_DEPTH:
            raise _yaml_error(f"it is nested past the limit of {_MAX_DEPTH} levels", mark)
        if size.size_bytes > _MAX_EXPANDED_BYTES:
            limit = byte_size(_MAX_EXPANDED_BYTES)
            raise _yaml_error(f"with its aliases written out, it is over the limit of {limit}", mark)


def _check_keys_are_unique(node: yaml.Node) -> None:
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _yaml_error(f"{key.value!r} is set twice", key.start_mark)
            seen.add(key.value)


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
