"""docs/stored-format.md against the code, and against what a writer really leaves."""

import dataclasses
import re

import pytest

from headrace.features.feature import _NOT_STORED, Feature, LogicalType
from headrace.features.statistics.kernel import BINS
from headrace.features.statistics.summary import Statistics
from headrace.shards.dataset import Dataset
from headrace.shards.log.change import Change, ChangesSummary, Totals
from headrace.shards.log.dead_letter import DeadLetter
from headrace.shards.log.document import FORMAT
from headrace.shards.log.entry import DeadLetterFile, Entry, File, Piece, Shard
from headrace.shards.log.summary import WIDTHS, Summary
from headrace.shards.log.versions import Begun, FeaturesFile, TimeTypes
from headrace.shards.parquet.checksums import BLOCK_BYTES
from headrace.shards.writer.pending import ASSURED_PERIODS, MAX_PERIODS, OPEN_SHARDS_BYTES
from headrace.text import byte_size
from tests.docs import examples
from tests.needs import ROOT
from tests.shards.writing import (
    FACTS,
    HALVES,
    READER,
    TOPIC,
    decoded,
    fill,
    open_writer,
    pinned_writer,
    write,
)

PAGE = "docs/stored-format.md"
TEXT = (ROOT / PAGE).read_text()

FIELDS = {
    "Entries": set(Entry.__struct_fields__),
    "Any file of an entry": set(File.__struct_fields__),
    "A shard of an entry": set(Shard.__struct_fields__) - set(File.__struct_fields__),
    "A dead-letter file of an entry": set(DeadLetterFile.__struct_fields__) - set(File.__struct_fields__),
    "Dead letters": set(DeadLetter.__struct_fields__),
    "Summaries": set(Summary.__struct_fields__),
    "A change": set(Change.__struct_fields__),
    "A piece": set(Piece.__struct_fields__),
    "Totals": set(Totals.__struct_fields__),
    "The summary of changes": set(ChangesSummary.__struct_fields__),
    "Statistics": set(Statistics().to_json()),
    "Features files": set(FeaturesFile.__struct_fields__),
    "A feature": {field.name for field in dataclasses.fields(Feature)} - _NOT_STORED.keys(),
    "The times file": set(TimeTypes.__struct_fields__),
    "The begun file": set(Begun.__struct_fields__),
}
PATH_PARTS = {
    ".gz or .zz": "(.gz|.zz)",
    ".": r"\.",
    "[": "(",
    "]": ")?",
    "<split>": r"\w+",
    "<day>": r"\d{4}-\d\d-\d\d",
    "<hour>": r"\d\d",
    "<partition>": r"\d{5}",
    "<number>": r"\d{5}",
    "<seq>": r"\d{10}",
    "<uuid>": r"\w{32}",
}


def first_column(heading):
    section = re.split(r"^#+ ", TEXT.partition(f"# {heading}\n")[2], flags=re.MULTILINE)[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


@pytest.fixture
def root(tmp_path, no_fsync):
    output = {"compression": "gzip", "roll": {"records": 1}}
    writer = pinned_writer(tmp_path, output=output, splits=HALVES, folders="hour")
    write(writer, decoded(range(35), bad={1}))
    fill(writer.begin(writer.log(0).recover(FACTS)), decoded([35]))
    return tmp_path / TOPIC


@pytest.mark.parametrize("heading", FIELDS)
def test_each_table_has_just_the_stored_fields(heading):
    assert first_column(heading) == FIELDS[heading]


def test_the_table_of_files_has_just_what_a_writer_leaves(root):
    parts = "|".join(map(re.escape, PATH_PARTS))
    patterns = {re.sub(parts, lambda part: PATH_PARTS[part[0]], path) for path in first_column("Files")}
    write(pinned_writer(root.parent / "parquet", output={"format": "parquet"}), decoded([0]))
    dated = READER.features.with_logical_types({"id": LogicalType.DATE})
    open_writer(root.parent / "dated").pin(dataclasses.replace(READER, features=dated), dict)
    roots = root.parent.rglob(TOPIC)
    files = [str(path.relative_to(each)) for each in roots for path in each.rglob("*") if path.is_file()]
    matches = {next((each for each in patterns if re.fullmatch(each, file)), file) for file in files}
    assert matches == patterns


def test_the_numbers_are_the_codes():
    for phrase in (
        f"| {FORMAT} | Every dataset, until",
        f"block of {WIDTHS[1]} or {WIDTHS[0]:,} entries",
        f"more than {MAX_PERIODS} days or hours, or more than {ASSURED_PERIODS} once",
        f"open shards take {byte_size(OPEN_SHARDS_BYTES)}",
        f"up to {BINS} counts",
        f"CRC-32 for each {byte_size(BLOCK_BYTES)}",
    ):
        assert phrase in " ".join(TEXT.split())


def test_the_example_lists_what_headrace_lists(root, capsys):
    (example,) = examples(PAGE, "python")
    exec(example.replace("dataset/car-sensors", str(root)), {})
    assert capsys.readouterr().out.splitlines() == [f"{each.path} 1" for each in Dataset(root).shards()]
