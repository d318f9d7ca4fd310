"""Parses an expression of the config, and refuses one that is not a function of its row."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from headrace.errors import ConfigError
from headrace.steps.engine import connect, quoted
from headrace.text import printable

_Node = dict[str, Any]

SELECT = "SELECT "
"""What precedes the expression in the query that positions refer to."""

_REFUSED_CLASSES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
# DuckDB's catalog calls these consistent, or lacks them.
_REFUSED_FUNCTIONS = {"getvariable", "version", "json_serialize_plan", "unnest", "unlist"}
_CLOCK_AND_SESSION = ("current_", "localtime")
_FUNCTIONS = """
    SELECT lower(function_name), bool_or(function_type = 'scalar' AND stability = 'CONSISTENT'),
        coalesce(list(macro_definition) FILTER (function_type = 'macro'), [])
    FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro', 'aggregate', 'window') GROUP BY ALL
"""
_RECENT_EXPRESSIONS = 1024
_WORDS_TO_TRY = 50


@dataclass(frozen=True)
class Expression:
    key: str
    """The setting that holds it."""
    text: str
    names: tuple[tuple[str, ...], ...]
    """Each name that it uses, in the parts that unquoted dots divide it into."""
    parameters: frozenset[str]
    """The names that may be a lambda's own, in lower case."""
    constant_positions: frozenset[int]

    @property
    def sql(self) -> str:
        return f"({self.text}\n)"  # The line break ends a comment.

    def error(self, problem: str) -> ConfigError:
        return _error(self.key, problem)


@lru_cache(_RECENT_EXPRESSIONS)
def parse_expression(key: str, text: str) -> Expression:
    try:
        nodes = list(_nodes(_single_tree(text)))
    except ValueError as error:
        raise _error(key, f"{error}{_keyword_hint(text)}") from None
    except RecursionError:
        raise _error(key, "it is nested too deeply") from None
    if refused := next(filter(None, map(_refused_part, nodes)), None):
        raise _error(key, not_of_its_row(refused))
    names = dict.fromkeys(filter(None, map(_name, nodes)))
    heads = (each for node in nodes if node["class"] == "LAMBDA" for each in _nodes(node["lhs"]))
    parameters = frozenset(name[0].lower() for name in map(_name, heads) if name)
    positions = frozenset(node.get("query_location", -1) for node in nodes if _is_constant(node))
    return Expression(key, text, tuple(names), parameters, positions)


def not_of_its_row(part: str) -> str:
    return f"{part} cannot be used, since an expression must depend on its own row and nothing else"


def is_clock_or_session(name: str) -> bool:
    return name.lower().startswith(_CLOCK_AND_SESSION)


def _error(key: str, problem: str) -> ConfigError:
    return ConfigError(printable(f"{key}: {problem}"))


def _keyword_hint(text: str) -> str:
    """For the first word that, once it is in quotes, lets the text be parsed."""
    for word in list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*", text)))[:_WORDS_TO_TRY]:
        with suppress(ValueError):
            _single_tree(re.sub(rf"\b{word}\b", quoted(word), text))
            return f". {word} is a word of SQL, so as a feature's name it needs double quotes"
    return ""


def _single_tree(text: str) -> _Node:
    tree = _tree(text)
    _tree(f"({text}\n)")  # It refuses a closing semicolon, and clauses such as FROM.
    return tree


def _tree(text: str) -> _Node:
    """Raises ValueError."""
    if _has_no_utf8(text):
        raise ValueError("it holds a character that SQL cannot")
    with closing(connect()) as connection:
        [(serialized,)] = connection.execute(
            "SELECT json_serialize_sql(?::VARCHAR)", [SELECT + text]
        ).fetchall()
    parsed = json.loads(serialized)
    if parsed["error"]:
        raise ValueError(f"this is not an SQL expression: {parsed['error_message'].splitlines()[0]}")
    match parsed["statements"]:
        case [{"node": {"select_list": [expression]}}]:
            return dict(expression)
    raise ValueError("expected one SQL expression")


def _has_no_utf8(text: str) -> bool:
    return "\0" in text or text.encode(errors="ignore").decode() != text


def _nodes(tree: Any) -> Iterator[_Node]:
    """Every part of an expression, and the whole."""
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and "class" in item:
            yield item
        if isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)


def _name(node: _Node) -> tuple[str, ...]:
    """In `city.lower()`, the parser takes the name for a schema."""
    if node["class"] == "FUNCTION" and node.get("schema") not in (None, "", "main"):
        return tuple(filter(None, (node.get("catalog"), node["schema"])))
    return tuple(node["column_names"]) if node["class"] == "COLUMN_REF" else ()


def _is_constant(node: _Node) -> bool:
    return bool(node["class"] == "CONSTANT" or (node["class"] == "CAST" and _is_constant(node["child"])))


def _refused_part(node: _Node) -> str | None:
    if node["class"] != "FUNCTION":
        return _REFUSED_CLASSES.get(node["class"])
    name, arguments = node["function_name"].lower(), node.get("arguments") or node.get("children", ())
    is_age_today = name == "age" and len(arguments) + bool(_name(node)) == 1
    return f"{name}()" if is_age_today or not _is_repeatable(name) else None


@cache
def _is_repeatable(function: str) -> bool:
    """True for an unknown one, which DuckDB then names, with a suggestion."""
    if function in _REFUSED_FUNCTIONS or is_clock_or_session(function):
        return False
    is_consistent, macros = _functions().get(function, (True, []))
    nodes = [node for macro in macros for node in _nodes(_tree(macro))]
    uses_clock = any(is_clock_or_session(name[0]) for name in map(_name, nodes) if name)
    others = (node for node in nodes if node.get("function_name") != function)
    return is_consistent or (bool(macros) and not uses_clock and not any(map(_refused_part, others)))


@cache
def _functions() -> dict[str, tuple[bool, list[str]]]:
    with closing(connect()) as connection:
        rows = connection.execute(_FUNCTIONS).fetchall()
    return {name: (bool(is_consistent), macros) for name, is_consistent, macros in rows}
