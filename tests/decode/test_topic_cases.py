"""Small topics of kinds that are easy to misread, each run through the service."""

import base64
import json
from pathlib import Path

import pytest

import headrace
from tests.ingest.rig import Rig

CASES = sorted((Path(__file__).parent / "cases").glob("*.json"))


def as_in_a_case(value):
    """Bytes are text, and so are NaN and the infinities."""
    if isinstance(value, list):
        return list(map(as_in_a_case, value))
    if isinstance(value, float) and value - value != 0:
        return json.dumps(value)
    return value.decode() if isinstance(value, bytes) else value


def rows_of(batch):
    columns = {
        name: each.to_list() if hasattr(each, "to_list") else each.tolist() for name, each in batch.items()
    }
    return [
        dict(zip(columns, as_in_a_case(list(row)), strict=True))
        for row in zip(*columns.values(), strict=True)
    ]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, broker, topic, registry, tmp_path):
    case = json.loads(path.read_text())
    broker.create_topic(topic, 1)
    rig = Rig(broker, topic, tmp_path)
    rig.use_registry(registry)
    rig.topic_settings |= case["topic"]
    for name, text in case.get("schema", {}).items():
        (tmp_path / name).write_bytes(base64.b64decode(text) if name.endswith(".binpb") else text.encode())
    if "schema" in case["topic"]:
        rig.topic_settings["schema"] = str(tmp_path / case["topic"]["schema"])
    for schema_id, each in case.get("registry", {}).items():
        subject = each.get("subject", "{topic}-value").format(topic=topic)
        assert registry.register(subject, each["schema"], each["schemaType"]) == int(schema_id)
    expected, bad = [], []
    for offset, each in enumerate(case["messages"]):
        value = bytes.fromhex(each["hex"]) if "hex" in each else each["text"].encode()
        rig.send([value], key=bytes.fromhex(each.get("key_hex", "")) or None, headers=each.get("headers"))
        rows = each.get("features", [])
        expected += rows if isinstance(rows, list) else [rows]
        bad += [offset] * ("error" in each)

    rig.run_to_end()

    rows = [row for batch in headrace.read_shards(rig.path) for row in rows_of(batch)]
    assert [
        {name: row[name] for name in wanted} for row, wanted in zip(rows, expected, strict=True)
    ] == expected
    assert [letter["offset"] for letter in rig.dead_letters()] == bad
