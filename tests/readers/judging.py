"""Checks every way of reading a dataset against the rows that it should give."""

import numpy as np

import headrace
from headrace.cli.inspect_report import build_report
from headrace.shards.dataset import Dataset
from headrace.shards.stores.location import open_store
from headrace.shards.verify import verify
from tests.features.statistics.oracle import assert_describes, assert_describes_elements
from tests.training.trips import by_id, rows


def with_nulls(feature, row):
    """A row's value, with None for each null."""

    def nulled(value, masks):
        present, *deeper = masks
        if present is False or not deeper:
            return None if present is False else value
        return [nulled(item, [mask and mask[index] for mask in deeper]) for index, item in enumerate(value)]

    masks = [*(level.mask for level in feature.levels), feature.mask]
    return nulled(row[feature.name], [mask and row[mask] for mask in masks])


def cells_at(feature, expected, depth):
    """The lists or values at a depth. A null one is None, and so is each item of its padding."""
    cells = [with_nulls(feature, row) for row in expected]
    for level in feature.levels[:depth]:
        cells = [item for each in cells for item in ([None] * (level.size or 0) if each is None else each)]
    return cells


def check_statistics(statistics, features, expected):
    assert list(statistics) == [each.name for each in features if not each.is_mask]
    for name, described in statistics.items():
        feature = features[name]
        for depth, lengths in enumerate(described.lengths):
            lists = cells_at(feature, expected, depth)
            assert_describes(lengths, [len(each) for each in lists if each is not None], lists.count(None))
        cells = cells_at(feature, expected, len(feature.levels))
        values = [each for each in cells if each is not None]
        if described.byte_lengths:
            assert_describes(described.byte_lengths, list(map(len, values)), cells.count(None))
            continue
        assert_describes(described, values, cells.count(None))
        if feature.shape and described.mean is not None:
            assert_describes_elements(described, np.array(cells, float).reshape(-1, *feature.shape))
        else:
            assert described.element_mean is None


def check_arrow(table, features, expected):
    def encoded(value):
        if isinstance(value, list):
            return list(map(encoded, value))
        return value.encode() if isinstance(value, str) else value

    assert (
        {each.name for each in features if not each.is_mask} <= set(table.schema.names) <= set(features.names)
    )
    for name, values in table.sort_by("id").to_pydict().items():
        assert encoded(values) == [with_nulls(features[name], row) for row in expected], name


def check_rows(read, path, features, expected, names):
    """All the features, and then each of these alone and as the label."""
    assert by_id(read(path, batch_size=7, shuffle=True, seed=1)) == expected
    in_order = rows(read(path))
    for name in names:
        assert rows(read(path, features=name)) == [{name: row[name]} for row in in_order], name
        if name != "id":
            mask = features[name].row_mask
            labelled = [
                {"id": row["id"], "label": row[name]} for row in in_order if mask is None or row[mask]
            ]
            batches = read(path, features="id", label=name, batch_size=1)
            assert (len(batches), rows(batches)) == (len(labelled), labelled), name


def check_dataset(path, expected):
    """Without TensorFlow. `expected` is in the order of `id`."""
    features = Dataset(path).features
    check_rows(headrace.read_shards, path, features, expected, features.names)
    check_arrow(headrace.read_shards(path).to_arrow().read_all(), features, expected)
    statistics = headrace.statistics(path)
    check_statistics(statistics, features, expected)
    report = build_report(Dataset(path))
    assert {
        name: (each["count"], each["null_ratio"], each["mean"]) for name, each in report.features.items()
    } == {name: (each.count, each.null_ratio, each.mean) for name, each in statistics.items()}
    assert all(list(sample) == list(statistics) for sample in report.samples)
    assert report.problems == verify(open_store(path, None)).problems == []
