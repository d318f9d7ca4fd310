"""Random schemas that change, and a plain Python model of what their rows should read as."""

import copy
import math
from dataclasses import dataclass, field, replace
from itertools import count

from headrace.features.feature import DType, FeatureSet, LogicalType
from headrace.features.naming import FieldPath

MISSING = "missing"
"""Stands for a node's default. No random string is this."""

DTYPES = {"long": DType.INT64, "float": DType.FLOAT32, "double": DType.FLOAT64, "string": DType.BYTES}
ZEROS = {"long": 0, "float": 0.0, "double": 0.0, "string": ""}


@dataclass
class Node:
    """An array has one child. A map's is a record of `key` and `value`. A record's default is `{}`."""

    kind: str
    name: str = ""
    children: list = field(default_factory=list)
    default: object = None
    nullable: bool = False
    size: int | None = None
    fill: object = None
    excluded: bool = False

    @property
    def is_stored(self):
        return any(each.is_stored for each in self.children) if self.children else not self.excluded

    @property
    def is_array(self):
        return self.kind in ("array", "map")

    def walk(self, path=FieldPath()):  # noqa: B008
        """Yields each node and its path."""
        yield self, path
        for child in self.children:
            yield from child.walk(self.path_of(child, path))

    def path_of(self, child, path):
        path = path.present() if self.nullable else path
        if not self.is_array:
            return path.field(child.name)
        inside = path.items()
        return replace(inside, levels=(*path.levels, replace(inside.levels[-1], size=self.size)))


def scalar(rng, kind):
    if kind == "string":
        return rng.choice(["", "a", "bc", "üß"])
    if kind != "long" and rng.random() < 0.03:
        return math.inf
    return rng.randrange(-9, 100) if kind == "long" else rng.randrange(-40, 400) / 4


def random_value(rng, node):
    if node.nullable and rng.random() < 0.3:
        return None
    if node.is_array:
        items = [random_value(rng, node.children[0]) for _ in range(node.size or rng.randrange(4))]
        return [each | {"key": f"k{n}"} for n, each in enumerate(items)] if node.kind == "map" else items
    if node.children:
        return {each.name: random_value(rng, each) for each in node.children}
    return scalar(rng, node.kind)


def stored_part(node, value):
    """What a shard keeps of a value."""
    if value is None or not node.children:
        return value
    if node.is_array:
        return [stored_part(node.children[0], each) for each in value]
    return {each.name: stored_part(each, value[each.name]) for each in node.children if each.is_stored}


def flatten(node, value, path=FieldPath()):  # noqa: B008
    """A value as features, by the schema that it is read with."""
    value = node.default if value is MISSING else value
    if not node.is_stored:
        return {}
    flat = {path.mask_name: value is not None} if node.nullable else {}
    if node.is_array:
        (child,) = node.children
        inside = node.path_of(child, path)
        items = [
            flatten(child, each, inside) for each in ([None] * (node.size or 0) if value is None else value)
        ]
        return flat | {name: [each[name] for each in items] for name in flatten(child, None, inside)}
    for child in node.children:
        flat |= flatten(
            child, None if value is None else value.get(child.name, MISSING), node.path_of(child, path)
        )
    if not node.children:
        value = (ZEROS[node.kind] if node.fill is None else node.fill) if value is None else value
        flat[path.name] = value.encode() if node.kind == "string" else value
    return flat


class Changes:
    """Each of the `schemas` follows from the one before by a few random changes."""

    def __init__(self, rng, versions, sizes=(None, None, 1, 2)):
        self.rng, self.sizes, self.names, self.gone = rng, sizes, count(), set()
        self.schemas = [Node("record", children=[Node("long", "id", default=0), *self.fields(3, 3)])]
        while len(self.schemas) < versions:
            before, schema = self.schemas[-1], copy.deepcopy(self.schemas[-1])
            for _ in range(rng.randrange(5)):
                self.change(schema, {path.name for _, path in before.walk()})
            if not self.gone.intersection(arrays_of(schema)):  # The writer refuses to bring an array back.
                self.gone |= set(arrays_of(before)) - set(arrays_of(schema))
                self.schemas.append(schema)

    def fields(self, number, depth):
        return [self.node(depth, f"f{next(self.names)}") for _ in range(number)]

    def node(self, depth, name=""):
        rng = self.rng
        kind = rng.choice(
            [*DTYPES, *(["record", "array"] * 3 + ["map"] * (None in self.sizes) if depth else [])]
        )
        node = Node(kind, name, nullable=rng.random() < 0.4)
        if kind == "record":
            node.children, node.default = self.fields(rng.randint(1, 2), depth - 1), {}
        elif kind == "map":
            entry = [Node("string", "key", default="k"), self.node(depth - 1, "value")]
            node.children, node.default = [Node("record", "", entry, {})], [{}] * rng.randrange(2)
        elif kind == "array":
            item, node.size = self.node(depth - 1), rng.choice(self.sizes)
            is_plain = item.kind in DTYPES and not item.nullable
            length = node.size or rng.randrange(3)
            node.children = [item]
            node.default = [scalar(rng, item.kind) if is_plain else MISSING for _ in range(length)]
        else:
            node.default = scalar(rng, kind)
            node.fill = {"string": "-"}.get(kind, 7) if node.nullable and rng.random() < 0.3 else None
        if node.nullable and rng.random() < 0.4:
            node.default = None
        return node

    def change(self, schema, older_names):
        entries = [each.children[0] for each, _ in schema.walk() if each.kind == "map"]
        nodes = [
            node
            for node, path in schema.walk()
            if path.name in older_names
            and node.name not in ("id", "key")
            and not any(node is e for e in entries)
        ]
        records = [each for each in nodes if each.kind == "record"]
        node, action = self.rng.choice(nodes[1:]), self.rng.choice(["add", "add", "mask", "mask", "exclude"])
        if action == "add":
            children = self.rng.choice(records).children
            children.insert(self.rng.randint(0, len(children)), *self.fields(1, 2))
        elif action == "mask":
            node.nullable = True
        else:
            leaves = [each for each in nodes if not each.children]
            excluded = [each for each in leaves if each.excluded]
            leaf = self.rng.choice(
                excluded if excluded and self.rng.random() < 0.5 else leaves or [Node("long")]
            )
            leaf.excluded = not leaf.excluded


def arrays_of(schema):
    return [path.level_name for node, path in schema.walk() if node.is_array and node.is_stored]


def features_of(schema, previous):
    """With the defaults that a writer would store after the `previous` features."""
    older_arrays, features = {each.name for each in previous.levels}, []
    arrays = {path.level_name: (node, path) for node, path in schema.walk() if node.is_array}
    for node, path in schema.walk():
        own = [path.mask_feature()] if node.nullable else []
        if not node.children:
            text = LogicalType.TEXT if node.kind == "string" else None
            value = (path.present() if node.nullable else path).feature(DTYPES[node.kind], text)
            own.append(replace(value, fill=node.fill))
        for feature in own if node.is_stored else []:
            new_arrays = [each.name for each in feature.levels if each.name not in older_arrays]
            top, top_path = arrays[new_arrays[0]] if new_arrays else (node, path)
            default, depth = as_stored(flatten(top, MISSING, top_path)[feature.name]), len(top_path.levels)
            if feature.name in previous:
                default, depth = previous[feature.name].default, previous[feature.name].default_depth
            features.append(replace(feature, default=default, default_depth=depth))
    return FeatureSet(features)


def as_stored(value):
    if isinstance(value, list):
        return list(map(as_stored, value))
    return value.decode("latin-1") if isinstance(value, bytes) else "inf" if value == math.inf else value
