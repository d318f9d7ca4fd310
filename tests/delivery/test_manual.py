import re

from tests.needs import ROOT


def test_the_manual_quotes_errors_that_exist():
    table = (ROOT / "docs/delivery.md").read_text().partition("## After a stop")[2]
    quotes = re.findall(r"^\| `([^`]+)` \|", table, re.MULTILINE)
    source = "".join(path.read_text() for path in ROOT.glob("service/headrace/**/*.py"))
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in source] == []
