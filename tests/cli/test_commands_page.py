import json
import re

import pytest
from typer.main import get_command

from headrace.cli import app
from tests.docs import examples
from tests.needs import ROOT
from tests.transcripts import replay, run, work_in

PAGE = "docs/commands.md"
COMMANDS = get_command(app).commands
SECTIONS = dict(
    re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", (ROOT / PAGE).read_text(), re.DOTALL | re.MULTILINE)
)


def usage(parameter):
    if parameter.param_type_name == "argument":
        return parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
    option = parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar or 'N'}"
    return option if parameter.required else f"[{option}]"


def test_the_page_has_every_command_and_no_other():
    assert SECTIONS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_section_gives_the_usage_and_each_option(name):
    parameters = COMMANDS[name].params
    assert (
        SECTIONS[name].split("\n")[1].split() == " ".join(["headrace", name, *map(usage, parameters)]).split()
    )
    options = [each.opts[0] for each in parameters if each.param_type_name == "option"]
    assert re.findall(r"^\| `(--[\w-]+)", SECTIONS[name], re.MULTILINE) == options


def test_the_example_runs(broker, registry, tmp_path, monkeypatch):
    for name, language in [("weather.avsc", "json"), ("headrace.yaml", "yaml"), ("weather.jsonl", "jsonl")]:
        (tmp_path / name).write_text(examples(PAGE, language)[0])
    broker.create_topic("weather", 2)
    work_in(tmp_path, broker, registry, monkeypatch)
    replay(PAGE)
    assert json.loads(run("headrace inspect dataset/weather --json"))["records"] == 3
