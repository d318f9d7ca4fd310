"""A target is a module in this folder with `one_round(rng)`, which raises if it finds a fault."""

import importlib
import random
from pathlib import Path

NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef one_round(" in path.read_text()
)


def run_round(name, seed):
    try:
        importlib.import_module(f"tests.fuzz.{name}").one_round(random.Random(seed))
    except Exception as error:
        error.add_note(f"Repeat it with: python -m tests.fuzz {name} --seed {seed} --seconds 0")
        raise
