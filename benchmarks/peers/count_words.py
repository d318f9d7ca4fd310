"""Lists a dataset's most frequent words in this process, saves them, and prints a Sample."""

import json
import sys
from collections import Counter
from heapq import nsmallest
from pathlib import Path

import headrace
from benchmarks.measure import timed

FEATURE = "words"


def with_headrace(dataset: str, size: int) -> list[str]:
    return headrace.vocabulary(dataset, FEATURE, size=size)


def with_counter(dataset: str, size: int) -> list[str]:
    counts: Counter[bytes] = Counter()
    for batch in headrace.read_shards(dataset, features=FEATURE):
        counts.update(batch[FEATURE].values.tolist())  # type: ignore[call-overload]
    return [
        word.decode() for word, _ in nsmallest(size, counts.items(), key=lambda pair: (-pair[1], pair[0]))
    ]


def main(contender: str, dataset: str, size: str, out: str) -> None:
    words: list[str] = []
    total = headrace.statistics(dataset)[FEATURE].count

    def count() -> int:
        words.extend({"headrace": with_headrace, "counter": with_counter}[contender](dataset, int(size)))
        return total

    print(json.dumps(timed(count)))
    Path(out).write_text(json.dumps(words))


if __name__ == "__main__":
    main(*sys.argv[1:])
