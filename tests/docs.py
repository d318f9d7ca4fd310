"""Reads the manual's examples, so that tests can run them."""

import re

from tests.needs import ROOT


def examples(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks, f"{page} has no {language} example"
    return blocks
