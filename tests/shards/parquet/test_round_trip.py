"""A Parquet shard gives back every bit of the batches that were written to it."""

import io
import json
import random

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.errors import DamagedFile
from headrace.features.batch import Batch, Column, Layout
from headrace.features.feature import DType, Feature, FeatureSet, LogicalType
from headrace.features.gather import gather
from headrace.shards.parquet import checksums, writer
from headrace.shards.parquet.reader import ParquetReader
from tests.decode.avro import generate as avro
from tests.decode.avro.reference import linked
from tests.decode.avro.test_cases import CASES
from tests.decode.example import generate as example
from tests.decode.json import generate as json_values
from tests.decode.protobuf import generate as protobuf
from tests.decode.protobuf import reference as protobuf_reference
from tests.decode.protobuf.test_properties import bodies_for
from tests.decode.support import decode, messages, save
from tests.shards.parquet.files import contents, read_back, shard_of
from tests.training.trips import array, encode, record

pytestmark = pytest.mark.kernels


def from_avro(folder, schema, bodies, **features):
    return decode(messages(*bodies), framing="none", schema=save(folder, schema), features=features).batch


def random_avro(rng, folder):
    schema = avro.random_schema(rng)
    bodies = [avro.encode(schema, avro.random_value(rng, linked(schema))) for _ in range(8)]
    return from_avro(folder, schema, bodies, doubles=rng.choice(["float32", "float64"]))


def random_protobuf(rng, _):
    file = protobuf.random_file(rng)
    return protobuf_reference.decoded(bodies_for(rng, file), file, file)[0]


def random_json(rng, _):
    kind = json_values.random_record(rng)
    bodies = [json_values.random_text(rng, kind.value(rng)) for _ in range(8)]
    return json_values.decoded(bodies, json_values.reader_of(kind, rng.random() < 0.5))[0]


def random_examples(rng, _):
    declaration = example.random_declaration(rng)
    return example.decoded([example.random_example(rng, declaration, 0) for _ in range(8)], declaration)[0]


def assert_comes_back(batch, rng):
    """Whole, each feature alone, and from a later row."""
    data, features = shard_of(batch), batch.features
    pq.read_table(io.BytesIO(data), use_threads=False).validate()
    assert contents(read_back(data, features)) == contents(batch)
    for name in rng.sample(features.names, min(len(features), 6)):
        wanted, skip = features.subset([name]), rng.randrange(len(batch))
        rest = gather([(batch, np.arange(skip, len(batch)))])
        assert contents(read_back(data, features, wanted, skip)) == contents(rest, wanted.names), name


@pytest.mark.parametrize("make", [random_avro, random_protobuf, random_json, random_examples])
def test_random_schemas(make, tmp_path):
    compared = 0
    for rng in map(random.Random, range(100)):
        if len(batch := make(rng, tmp_path)) and len(batch.features):
            assert_comes_back(batch, rng)
            compared += 1
    assert compared > 80


def test_the_corner_cases_of_avro(tmp_path):
    compared = 0
    for case in (json.loads(path.read_text()) for path in CASES):
        bodies = [bytes.fromhex(each["hex"]) for each in case["messages"] if "features" in each]
        if bodies and "references" not in case:
            batch = from_avro(tmp_path, case["writer_schema"], bodies, doubles="float64")
            if len(batch.features):
                assert_comes_back(batch, random.Random(0))
                compared += 1
    assert compared > 20


@pytest.mark.parametrize("fills", [False, True])
def test_shapes_and_fills_under_nulls(tmp_path, fills):
    cell = record("Cell", size=["null", "float"], tag="string", pair=["null", array(["null", "boolean"])])
    schema = record("Row", cells=["null", array(["null", cell])], grid=["null", array(array("long"))])
    full = {"size": 0.5, "tag": "t", "pair": [True, None]}
    rows = [
        {"cells": None, "grid": [[1], [2]]},
        {"cells": [None, full], "grid": None},
        {"cells": [full | {"size": None, "pair": None}, full], "grid": [[3], [4]]},
    ]
    overrides = {"cells.tag": {"shape": [2]}, "cells.pair": {"shape": [2, 2]}, "cells.size": {}}
    overrides["grid"] = {"shape": [2, 1]}
    if fills:
        for name, fill in {"cells.size": "nan", "cells.tag": "none", "cells.pair": -1, "grid": 7}.items():
            overrides[name]["fill"] = fill
    batch = from_avro(tmp_path, schema, [encode(row, schema) for row in rows], overrides=overrides)
    assert pq.read_table(io.BytesIO(shard_of(batch))).to_pydict() == {
        "cells.size": [None, [None, 0.5], [None, 0.5]],
        "cells.tag": [None, [None, "t"], ["t", "t"]],
        "cells.pair": [None, [None, [True, None]], [None, [True, None]]],
        "grid": [row["grid"] for row in rows],
    }
    for seed in range(5):
        assert_comes_back(batch, random.Random(seed))


def column_of(values, dtype, logical_type=None, name="value"):
    layout = Layout(FeatureSet([Feature(name, name, dtype, logical_type=logical_type)]))
    return Batch.from_columns(layout, len(values), {name: Column(values)})


def test_text_that_is_not_utf8_is_escaped_with_a_warning_and_comes_back(caplog):
    texts = [b"caf\xe9", "café 🚗".encode(), b"", b"\xed\xa0\x80", "\U0010fee9".encode(), b"\xf4"]
    batch = column_of(texts, DType.BYTES, LogicalType.TEXT)
    data = shard_of(batch, batch)
    assert caplog.text.count("value holds text that is not UTF-8") == 1
    table = pq.read_table(io.BytesIO(data))
    table.validate(full=True)
    assert table["value"].to_pylist()[:3] == ["caf\U0010fee9", "café 🚗", ""]
    assert read_back(data, batch.features)["value"].to_list() == texts * 2


def test_a_character_that_two_rows_share_is_not_text():
    batch = column_of([b"\xc3", b"\xa9"], DType.BYTES, LogicalType.TEXT)
    pq.read_table(io.BytesIO(shard_of(batch))).validate(full=True)
    assert_comes_back(batch, random.Random(0))


@pytest.mark.parametrize("logical_type", [each for each in LogicalType if each.is_time])
def test_numbers_that_are_no_real_time(logical_type):
    most = 2**31 if logical_type in (LogicalType.DATE, LogicalType.TIME_MILLIS) else 2**63
    values = np.array(
        [0, -1, 1_767_268_800, most - 1, -most, most // 1000, most // 1000 + 1, most // 10**6 * 10**6]
    )
    assert_comes_back(column_of(values, DType.INT64, logical_type), random.Random(0))


def test_a_name_that_looks_like_the_path_of_another_column(tmp_path):
    schema = record("Row", a=array("long"), b="long", c="long")
    overrides = {"b": {"name": "a.list"}, "c": {"name": "a.list.element"}}
    batch = from_avro(tmp_path, schema, [encode({"a": [1, 2], "b": 3, "c": 4}, schema)], overrides=overrides)
    assert_comes_back(batch, random.Random(0))


class CountingFile(io.BytesIO):
    read_bytes = 0

    def read(self, size=-1):
        self.read_bytes += len(data := super().read(size))
        return data


@pytest.fixture
def wide():
    """(a shard of 8 row groups, its features). Nearly all of it is `noise`."""
    features = FeatureSet([Feature("noise", "noise", DType.BYTES), Feature("id", "id", DType.INT64)])
    rng, rows = random.Random(0), 64
    size = writer.ROW_GROUP_BYTES // rows
    batches = []
    for group in range(8):
        noise, ids = [rng.randbytes(size) for _ in range(rows)], np.arange(rows) + group * rows
        batches.append(
            Batch.from_columns(Layout(features), rows, {"noise": Column(noise), "id": Column(ids)})
        )
    return shard_of(*batches), features


def test_only_the_columns_and_the_row_groups_that_are_asked_for_are_read(wide):
    data, features = wide
    for wanted, skip, most_share in [(["id"], 0, 0.04), (["id", "noise"], 500, 0.15)]:
        file = CountingFile(data)
        batches = list(ParquetReader(features, features.subset(wanted), "snappy").read(file, "shard", skip))
        assert np.concatenate([each.cells("id") for each in batches]).tolist() == list(range(skip, 512))
        assert file.read_bytes < most_share * len(data)


def test_other_readers_find_every_row_group(wide, tmp_path):
    (path := tmp_path / "shard.parquet").write_bytes(wide[0])
    table = pq.read_table(path)
    assert table["id"].to_pylist() == list(range(512))
    assert polars.read_parquet(path).to_dict(as_series=False) == table.to_pydict()
    assert duckdb.sql(f"select noise from '{path}' where id = 500").fetchall() == [
        (table["noise"][500].as_py(),)
    ]


def test_an_open_shard_keeps_no_buffers_between_row_groups():
    batch = column_of(np.arange(writer.ROW_GROUP_BYTES // 8), DType.INT64)
    file, format = io.BytesIO(), writer.ParquetFormat("snappy", "events")
    stream, before = format.open(file.write, None), pa.total_allocated_bytes()
    format.write(batch, [(stream, np.arange(len(batch)))])
    assert file.tell() > len(batch)
    assert pa.total_allocated_bytes() - before < 10_000


def test_a_reader_holds_one_row_group_at_a_time(wide):
    data, features = wide
    before = pa.total_allocated_bytes()
    for batch in ParquetReader(features, features, "snappy").read(io.BytesIO(data), "shard"):
        assert len(batch.heap) < 2 * writer.ROW_GROUP_BYTES
        assert pa.total_allocated_bytes() - before < writer.ROW_GROUP_BYTES


def test_a_row_group_of_booleans_is_as_small_once_decoded():
    batch = column_of(np.ones(writer.ROW_GROUP_BYTES // 4, np.int64), DType.INT64, LogicalType.BOOLEAN)
    groups = ParquetReader(batch.features, batch.features, "snappy").read(
        io.BytesIO(shard_of(batch)), "shard"
    )
    assert [each.cells("value").nbytes for each in groups] == [writer.ROW_GROUP_BYTES] * 2


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


@pytest.mark.parametrize("block_bytes", [8, 50, 1024])
def test_a_change_to_any_byte_is_noticed(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", block_bytes)
    schema = record("Row", id="long", tags=array(["null", "string"]), speed=["null", "float"])
    rows = [{"id": id, "tags": ["a", None][: id % 3], "speed": id or None} for id in range(20)]
    batch = from_avro(tmp_path, schema, [encode(row, schema) for row in rows])
    data = shard_of(batch)
    assert contents(read_back(data, batch.features)) == contents(batch)
    for damaged in [*(flipped(data, at) for at in range(len(data))), data[:-1], data[:5], b""]:
        with pytest.raises(DamagedFile, match=r"^shard is damaged: .* fails its checksum"):
            read_back(damaged, batch.features)


def test_a_shard_of_other_features_is_refused():
    ids, text = column_of(np.arange(3), DType.INT64), column_of([b"a"], DType.BYTES)
    with pytest.raises(DamagedFile, match="its columns are not the dataset's features"):
        read_back(shard_of(text), ids.features)
