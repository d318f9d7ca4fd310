import json
import subprocess
import sys

from tests.training.trips import trip

READER = """
import json, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "torch", "jax"]))  # Importing one now fails.
import headrace
path, config = json.loads(sys.argv[1])
stored = headrace.read_shards(path, shuffle=True, label="jd")
for batches in stored, headrace.read_kafka(config, "fleet", label="jd"):
    batches.load_state_dict(batches.state_dict())
    rows = (zip(features["id"].tolist(), labels.tolist()) for features, labels in batches)
    print(sorted([*row] for each in rows for row in each))
for adapter in batches.to_torch, batches.to_tensorflow:
    try:
        adapter()
    except ImportError as error:
        print(error)
"""


def test_both_readers_work_where_no_framework_can_be_imported(fleet):
    command = [sys.executable, "-c", READER, json.dumps([str(fleet.path), fleet.config])]
    stored, live, *errors = subprocess.check_output(command, text=True).splitlines()
    assert json.loads(stored) == json.loads(live) == [[id, trip(id)["jd"]] for id in range(600)]
    assert errors == [
        "to_torch needs PyTorch: install Headrace's `torch` extra",
        "to_tensorflow needs TensorFlow: install Headrace's `tensorflow` extra",
    ]
