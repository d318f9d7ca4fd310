import json
from pathlib import Path

import pytest

import headrace
from tests.decode.support import exactly, rows_of

pytestmark = pytest.mark.kernels

CASES = sorted((Path(__file__).parent / "cases").glob("*.json"))
WORDING = {
    "truncated": "truncated: the body ends inside",
    "trailing bytes": "trailing-bytes",
    "enum index out of range": "index outside its enum",
    "union index out of range": "index outside its union",
    "reader field has no default": "lacks the field decks, which has no default",
}


def expected_value(value):
    if isinstance(value, list):
        return [expected_value(item) for item in value]
    if isinstance(value, dict):
        return bytes.fromhex(value["hex"]) if "hex" in value else float(value["float"])
    return value.encode() if isinstance(value, str) else value


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = json.loads(path.read_text())
    options = {"reader_schema": case.get("reader_schema"), "references": case.get("references", ())}
    errors = {index: WORDING[each["error"]] for index, each in enumerate(case["messages"]) if "error" in each}
    if len(errors) == len(case["messages"]):
        with pytest.raises(headrace.HeadraceError, match=errors[0]):
            headrace.decode_avro_init(case["writer_schema"], **options)
        return

    schema = headrace.decode_avro_init(case["writer_schema"], **options)
    result = schema.decode([bytes.fromhex(each["hex"]) for each in case["messages"]])

    good = [each["features"] for each in case["messages"] if "features" in each]
    assert exactly(rows_of(result)) == exactly({k: expected_value(v) for k, v in row.items()} for row in good)
    assert result.errors.keys() == errors.keys()
    assert all(errors[index] in text for index, text in result.errors.items())
    assert sorted([*result.indexes, *errors]) == list(range(len(case["messages"])))
