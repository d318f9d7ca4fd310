"""The words of a stored feature, most frequent first."""

from collections.abc import Generator
from typing import Any

from headrace.decode.formats import typed_features
from headrace.features.batch import Batch
from headrace.features.feature import Feature, LogicalType
from headrace.kernels.jit import Ints
from headrace.kernels.words import UNKNOWN
from headrace.readers.encoding import WordList, WordTable, as_word_list, blanks, check_has_words, word_text
from headrace.readers.options import named_feature, positive
from headrace.readers.stored.query import ShardQuery, StoreOptions
from headrace.shards.log.entry import Shard
from headrace.shards.reader import DatasetReader
from headrace.shards.stores.location import Location


def vocabulary(
    dataset: Location,
    feature: str,
    *,
    size: int | None = None,
    min_count: int = 1,
    split: str | None = None,
    snapshot: str | None = None,
    extend: WordList | None = None,
    options: StoreOptions = None,
) -> list[Any]:
    """List a feature's words, for `encode` or `label_vocabulary`. It needs no framework.

    It reads the feature from every shard and counts exactly. Each item of an array counts, and nulls and
    padding do not. Counts that do not fit in memory go to a temporary folder.

    Args:
        dataset: `<output.path>/<topic>`, as a folder or an object store's URL.
        feature: The name of a string or integer feature.
        size: The most words to return, those of `extend` included. It never cuts those.
        min_count: How often a word must occur to be listed.
        split: The name of the split to count. The default is every record.
        snapshot: A value from `snapshot()`. Counts the dataset as it was then.
        extend: An earlier vocabulary. Its words keep their places, and new ones follow.
        options: The object store's settings, as in the config's `output.options`.

    Returns:
        The words, most frequent first. Ties go by their bytes, or by value. Text is `str`, in which a byte
        that is not UTF-8 is a lone surrogate, as under `surrogateescape`. Other strings are `bytes`.

    Raises:
        HeadraceError: An argument is wrong, the dataset cannot be read, the snapshot's shards have expired,
            or the temporary folder is full.
    """
    size, min_count = None if size is None else positive(size, "size"), positive(min_count, "min_count")
    query = ShardQuery(dataset, options, snapshot)
    chosen = named_feature(typed_features(query.stored.schema), feature, "feature")
    check_has_words(chosen, "feature")
    earlier = [] if extend is None else list(as_word_list(extend, "extend"))
    known = WordTable.from_option(earlier, chosen, "extend") if earlier else None
    shards = query.shards(split)
    if size is not None and size <= len(earlier):
        return earlier

    from headrace.readers.stored.word_counts import most_frequent  # DuckDB is loaded only where it is used.

    cells = _new_words(DatasetReader(query.stored, [feature]), shards, chosen, known)
    as_word = word_text if chosen.logical_type == LogicalType.TEXT else None
    for words in most_frequent(chosen, cells, size and size - len(earlier), min_count):
        earlier.extend(map(as_word, words) if as_word else words)
    return earlier


def _new_words(
    reader: DatasetReader, shards: list[Shard], feature: Feature, known: WordTable | None
) -> Generator[tuple[Batch, Ints], None, None]:
    """Each batch, with the cells of its words that are not known."""
    for shard in shards:
        for batch in reader.read(shard):
            is_new = ~blanks(batch, feature)
            if known:
                is_new &= known.numbers(batch, feature) == UNKNOWN
            yield batch, batch.cells(feature.name)[is_new]
