"""What `encode` and `vocabulary` should give, in plain Python."""

from collections import Counter

from tests.docs import examples
from tests.training.trips import listed, trip

_names = {"print": lambda _: None}
exec(next(each for each in examples("docs/encoding.md", "python") if "def bucket" in each), _names)
bucket = _names["bucket"]

ENCODE = {"car": ["car3", b"car1", "nowhere"], "gear": 5, "stops.name": 7, "stops.waits": [0, 6, 599, 3]}
CHOICE = {"features": ["id", "car", "gear*", "stops.*"], "label": "jd", "weight": "engine.rpm"}
OPTIONS = CHOICE | {"encode": ENCODE, "batch_size": 64}


def encoded(value, how):
    if isinstance(value, list):
        return [encoded(each, how) for each in value]
    if value is None:
        return 0
    if isinstance(how, int):
        return bucket(value, how)
    words = list(map(as_stored, how))
    return words.index(as_stored(value)) + 1 if as_stored(value) in words else 0


def as_stored(word):
    return word.encode(errors="surrogateescape") if isinstance(word, str) else word


def words_in(value):
    if isinstance(value, list):
        return [word for each in value for word in words_in(each)]
    return [] if value is None else [value]


def by_frequency(words, min_count=1):
    counts = Counter(words)
    frequent = (word for word in counts if counts[word] >= min_count)
    return sorted(frequent, key=lambda word: (-counts[word], as_stored(word)))


def expected_trips(encode=ENCODE):
    """Of the fleet under CHOICE."""
    found = []
    for each in map(trip, range(600)):
        words = {name: each[name] for name in ("car", "gear")}
        words |= {f"stops.{name}": [stop[name] for stop in each["stops"]] for name in ("name", "waits")}
        row = {name: encoded(value, encode[name]) for name, value in words.items()}
        row["gear-present"] = each["gear"] is not None
        row["stops.waits-item-present"] = [[x is not None for x in waits] for waits in words["stops.waits"]]
        weight = each["engine"]["rpm"] if each["engine"] else 0
        found.append(row | {"id": each["id"], "label": each["jd"], "weight": weight})
    return found


def weighted_rows(batches, as_list=listed):
    found = []
    for features, label, weight in batches:
        assert str(weight.dtype).rstrip("'>").endswith("float32")
        columns = features | {"label": label, "weight": weight}
        lists = map(as_list, columns.values())
        found += [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
    return sorted(found, key=lambda row: row["id"])
