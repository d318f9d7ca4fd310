"""Keeps the troubleshooting page in step with what Headrace says."""

import ast
import re

from tests.needs import ROOT

PAGE = (ROOT / "docs/troubleshooting.md").read_text()


def quoted_in_first_column(page, heading):
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    first_cells = re.findall(r"^\|([^|]*)", "".join(tables), re.MULTILINE)
    return re.findall(r"`([^`]+)`", "".join(first_cells))


def strings_in(path):
    """Without docstrings and comments, which no user sees."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_the_manual_quotes_errors_that_exist():
    quotes = quoted_in_first_column(PAGE, "The message says")
    source = "\n".join(text for path in ROOT.glob("service/headrace/**/*.py") for text in strings_in(path))
    assert len(quotes) > 40
    assert [quote for quote in quotes if quote not in source] == []


def test_every_reason_for_a_dead_letter_is_explained():
    """The metrics' test compares the monitoring page's list with the code."""
    listed = re.search(r"The reasons are [^.]+", (ROOT / "docs/monitoring.md").read_text())[0]
    assert sorted(quoted_in_first_column(PAGE, "Reason")) == sorted(re.findall(r"`(.+?)`", listed))
