"""Turns a decoded record into the same `tf.train.Example` that Headrace writes, by hand.

The schema is walked once, and values go straight into the Example's lists, which is
quicker than building a `tf.train.Feature` for each.
"""

from collections.abc import Callable
from typing import Any

Put = Callable[[Any, Any], None]
"""Adds a value, or None for what lies under a null, to an Example's map of features."""


def compile_put(schema: Any, name: str = "", depth: int = 0) -> Put:
    """Takes the Avro types that the workloads use, with every named type written out."""
    if isinstance(schema, list):
        (inner,) = (branch for branch in schema if branch != "null")
        return _nullable(inner, name, depth)
    if isinstance(schema, str):
        return _scalar(schema, name)
    return (
        _record(schema, name, depth) if schema["type"] == "record" else _array(schema["items"], name, depth)
    )


def _scalar(kind: str, name: str) -> Put:
    if kind in ("float", "double"):
        return lambda features, value: features[name].float_list.value.append(0.0 if value is None else value)
    if kind == "string":
        return lambda features, value: features[name].bytes_list.value.append(
            value.encode() if value else b""
        )
    if kind == "bytes":
        return lambda features, value: features[name].bytes_list.value.append(value or b"")
    return lambda features, value: features[name].int64_list.value.append(int(value or 0))


def _nullable(inner: Any, name: str, depth: int) -> Put:
    put_value, put_mask = compile_put(inner, name, depth), _scalar("boolean", f"{name}-present")
    if depth == 0 and isinstance(inner, str):
        return lambda features, value: None if value is None else put_value(features, value)

    def put(features: Any, value: Any) -> None:
        put_mask(features, value is not None)
        put_value(features, value)

    return put


def _record(schema: Any, name: str, depth: int) -> Put:
    prefix = f"{name}." if name else ""
    fields = [
        (each["name"], compile_put(each["type"], prefix + each["name"], depth)) for each in schema["fields"]
    ]

    def put(features: Any, record: Any) -> None:
        get = (record or {}).get
        for key, put_field in fields:
            put_field(features, get(key))

    return put


def _array(items: Any, name: str, depth: int) -> Put:
    put_item, put_length = compile_put(items, name, depth + 1), _scalar("long", f"{name}-lengths")

    def put(features: Any, values: Any) -> None:
        if depth:
            put_length(features, len(values or ()))
        if items == "float":
            features[name].float_list.value.extend(values)
        else:
            for item in values or ():
                put_item(features, item)

    return put
