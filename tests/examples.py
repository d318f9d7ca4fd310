"""Reads shards with TensorFlow's own ops alone."""

import struct


def stored_form(row):
    """In a dataset, booleans are integers, but masks stay booleans."""

    def convert(value):
        return (
            [convert(item) for item in value]
            if isinstance(value, list)
            else int(value)
            if isinstance(value, bool)
            else value
        )

    return {name: value if name.endswith("-present") else convert(value) for name, value in row.items()}


def parse_with_tensorflow(path, features):
    """Rows of Python values, with masks and float64 restored."""
    import tensorflow as tf

    def spec(feature):
        dtype = {"bool": tf.int64, "int64": tf.int64, "float32": tf.float32}.get(feature.dtype, tf.string)
        lengths = [tf.io.RaggedFeature.RowLengths(f"{level.name}-lengths") for level in feature.levels[1:]]
        return tf.io.RaggedFeature(dtype, feature.name, lengths)

    def restore(value, dtype):
        if isinstance(value, list):
            return [restore(item, dtype) for item in value]
        return (
            struct.unpack("<d", value)[0] if dtype == "float64" else bool(value) if dtype == "bool" else value
        )

    records = next(iter(tf.data.TFRecordDataset(str(path)).batch(100_000)))
    stored = [feature for feature in features if feature.name not in features.implied_masks]
    parsed = tf.io.parse_example(records, {feature.name: spec(feature) for feature in stored})
    rows = [{} for _ in range(len(records))]
    for feature in stored:
        for row, values in zip(rows, restore(parsed[feature.name].to_list(), feature.dtype), strict=True):
            if feature.omitted_when_null:
                row[feature.mask] = bool(values)
                values = values or [{"bytes": b"", "int64": 0}.get(feature.dtype, 0.0)]
            (row[feature.name],) = [values] if feature.levels else values
    return rows
