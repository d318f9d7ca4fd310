"""A pickle names its classes by module, so moving one breaks it."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = {
    "compiled-schema": """
columns = loaded.decode([b"\\6"]).columns
assert {name: each.to_list() for name, each in columns.items()} == {"at.x": [3], "label": [b"new"]}
""",
    "position": """
import headrace
assert loaded == headrace.Position.from_json(open("training/position.json").read())
""",
}


@pytest.mark.parametrize("name", CHECKS)
def test_it_loads_in_a_process_that_has_imported_nothing(name):
    program = f"import pickle\nloaded = pickle.load(open('pickles/{name}.pickle', 'rb'))" + CHECKS[name]
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)
