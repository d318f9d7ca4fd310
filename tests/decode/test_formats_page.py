import ast

import pytest

from headrace.config import load_config
from headrace.decode.topic import TopicDecoder
from headrace.produce.lines import line_encoder
from tests.decode.protobuf.protos import compiled, save_set
from tests.decode.support import exactly, messages
from tests.docs import examples

PAGE = "docs/formats.md"


@pytest.mark.parametrize(("index", "topic"), list(enumerate(["trips", "images"])))
def test_each_line_gives_the_features_shown(tmp_path, index, topic):
    config, declaration = examples(PAGE, "yaml")
    texts = {"headrace.yaml": config, "image.yaml": declaration}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    save_set(tmp_path / "trip.binpb", compiled(examples(PAGE, "proto")[0]))
    settings = load_config(tmp_path / "headrace.yaml").topic(topic)
    decoder = TopicDecoder(topic, settings, None)
    decoder.adopt(decoder.propose(None))

    (body,) = line_encoder(settings, None).encode([examples(PAGE, "jsonl")[index].encode()])

    shown = ast.literal_eval(examples(PAGE, "python")[index])
    assert exactly(decoder.decode(messages(body)).batch.rows()) == exactly([shown])
