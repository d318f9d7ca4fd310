"""Whatever a damaged body decodes to, a plain reading gives the same."""

import headrace
from headrace.errors import IncompatibleSchema
from tests.decode.avro.generate import changed, encode, random_schema, random_value
from tests.decode.avro.reference import TooLong, linked, plain_features
from tests.decode.support import exactly, rows_of
from tests.fuzz.mutate import mutated

MOST_ITEMS_TO_COMPARE = 100_000


def one_round(rng):
    writer = random_schema(rng)
    reader = changed(rng, writer) if rng.random() < 0.5 else writer
    written, read = linked(writer), linked(reader)
    good = [encode(writer, random_value(rng, written)) for _ in range(4)]
    bodies = [mutated(rng, rng.choice(good)) for _ in range(40)]
    try:
        result = headrace.decode_avro_init(writer, reader_schema=reader).decode(bodies)
    except IncompatibleSchema:
        return
    assert sorted([*result.indexes, *result.errors]) == list(range(len(bodies)))
    if any(
        len(part) > MOST_ITEMS_TO_COMPARE
        for column in result.columns.values()
        for part in (column.values, *column.row_splits)
    ):
        return
    for index, row in zip(result.indexes, rows_of(result), strict=True):
        try:
            assert exactly([row]) == exactly([plain_features(bodies[index], written, read)])
        except TooLong:
            continue
