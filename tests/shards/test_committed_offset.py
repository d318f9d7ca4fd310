"""How far a replica takes another's partition to have got."""

import pytest

from headrace.errors import Outage
from headrace.shards.stores.local import LocalStore
from tests.shards.writing import FACTS, decoded, pinned_writer, write


def test_an_entry_counts_once_its_files_are_in_place_and_after_they_expire(tmp_path, monkeypatch):
    def die(*_):
        raise Outage("store", "the writer was killed")

    writer, onlooker = pinned_writer(tmp_path), pinned_writer(tmp_path).log(0)
    write(writer, decoded(range(5)))
    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(LocalStore, "move", die)
        write(writer, decoded(range(5, 9)))
    assert onlooker.committed_offset() == 5
    writer.log(0).recover(FACTS)
    assert onlooker.committed_offset() == 9

    write(writer, decoded(range(9, 12)))
    for shard in list(tmp_path.rglob("*.tfrecord")):
        shard.unlink()
    assert onlooker.committed_offset() == 12
