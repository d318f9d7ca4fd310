import json

import pytest

from tests.decode.stored import through_tensorflow
from tests.decode.support import decoder_for, exactly, messages, save


@pytest.fixture
def topic_of(tmp_path):
    class Topic:
        def __init__(self, schema, **config):
            config = {
                "format": "json",
                "framing": "none",
                "schema": save(tmp_path, schema, "event.json"),
            } | config
            self.decoder = decoder_for(**config)

        def decode(self, *values):
            texts = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in values]
            return self.decoder.decode(messages(*texts))

        def faults(self, *values):
            return {index: str(fault) for index, fault in self.decode(*values).faults.items()}

        def expect(self, *values, rows):
            decoded = self.decode(*values)
            assert not decoded.faults
            assert exactly(decoded.batch.rows()) == exactly(rows)
            assert exactly(through_tensorflow(decoded.batch, tmp_path)) == exactly(rows)

    return Topic
