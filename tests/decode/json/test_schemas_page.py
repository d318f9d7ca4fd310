"""The examples in the manual's sections on inferred and named JSON schemas."""

import ast

import pytest
import yaml

from headrace.config import load_config
from headrace.decode.topic import TopicDecoder
from tests.decode.support import decode, exactly, messages
from tests.docs import examples

PAGE = "docs/json.md"


@pytest.mark.parametrize(("index", "topic"), list(enumerate(["clicks", "orders"])))
def test_each_example_gives_the_features_shown(tmp_path, index, topic):
    (tmp_path / "headrace.yaml").write_text(examples(PAGE, "yaml")[0])
    (tmp_path / "order.json").write_text(examples(PAGE, "json")[0])
    sample = messages(*examples(PAGE, "jsonl")[index].encode().splitlines())
    decoder = TopicDecoder(topic, load_config(tmp_path / "headrace.yaml").topic(topic), None)

    decoder.adopt(decoder.propose(None, sample))

    shown = ast.literal_eval(examples(PAGE, "python")[index])
    assert exactly(decoder.decode(sample).batch.rows())[:1] == exactly([shown])


def test_the_override_makes_a_float_of_a_key_that_is_whole_so_far():
    setting = yaml.safe_load(examples(PAGE, "yaml")[1])

    decoded = decode(messages(b'{"kg": 2}'), format="json", framing="none", **setting)

    assert exactly(decoded.batch.rows()) == exactly([{"kg-present": True, "kg": 2.0}])
