"""Reads the manual's examples, so that tests can run them."""

import re

from tests.needs import ROOT


def examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has no {language} example"
    return blocks


def table_keys(page, heading):
    """The names in the first column of the table under this column heading."""
    table = (ROOT / page).read_text().split(f"\n| {heading} |")[1].split("\n\n")[0]
    return [name for cell in re.findall(r"^\|(.*?)\|", table, re.M) for name in re.findall(r"`(\w+)", cell)]
