"""Damage for bytes and for parsed JSON."""

import copy

HOSTILE_VARINTS = [
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff\xff\xff\xff\x0f",
    b"\xfe\xff\xff\xff\x1f",
    b"\x80" * 8 + b"\x20",
    b"\xfe" + b"\xff" * 8 + b"\x01",
    b"\xff" * 9 + b"\x01",
    b"\xff" * 11,
]
ODD_VALUES = [None, True, -1, 0, 2**31, 2**70, 1.5, "", "a.b", "\ud800", "\n", [], {}, [[]], {"type": {}}]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randint(0, len(data))
        end = min(len(data), at + rng.choice([1, 1, 2, 8]))
        match rng.randrange(6):
            case 0:
                data[at:end] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at:end])
            case 1:
                data[at:end] = rng.randbytes(end - at)
            case 2:
                data[at:end] = rng.choice(HOSTILE_VARINTS)
            case 3:
                del data[at:end]
            case 4:
                del data[at:]
            case _:
                data[at:at] = data[rng.randint(0, at) : end]
    return bytes(data)


def mutated_json(rng, document, words=()):
    """Replace, drop or graft some nodes. `words` are values that mean something to the parser."""
    holder = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places = list(_places(holder))
        parent, key = rng.choice(places)
        other, other_key = rng.choice(places)
        match rng.randrange(4):
            case 0 if parent is not holder:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(other[other_key])
            case 2 if words and isinstance(parent, dict):
                parent[rng.choice(words)] = copy.deepcopy(rng.choice([*ODD_VALUES, *words]))
            case _:
                parent[key] = copy.deepcopy(rng.choice([*ODD_VALUES, *words]))
    return holder[0]


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
