import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import pytest

from headrace.cli import maintenance
from headrace.errors import DamagedFile
from tests.cli.desk import HEADRACE, headrace
from tests.docs import examples
from tests.ingest.rig import Rig
from tests.joins.shop import impression
from tests.maintenance.orders import Orders, both_formats, ids_of
from tests.needs import ROOT
from tests.released import rides, trips
from tests.released.test_dataset import read
from tests.shards.writing import edit
from tests.transcripts import matches

PAGE = "docs/maintenance.md"
FIRST_RELEASE = "610f1e3"


def test_the_page(broker, topic, tmp_path, monkeypatch):
    config, _ = examples(PAGE, "yaml")
    (tmp_path / "headrace.yaml").write_text(config)
    (tmp_path / "mended.yaml").write_text(re.sub(r"(CAST\(.*\))", r"try(\1)", config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADRACE_KAFKA__BOOTSTRAP_SERVERS", broker.address)
    monkeypatch.setenv("HEADRACE_HTTP__PORT", "0")
    broker.create_topic("orders", 1)
    customers = [f"{name}@example.com" for name in ("ann", "bo", "cy", "di")]
    orders = [{"customer": customers[n % 4], "quantity": "two" if n % 10 == 4 else "2"} for n in range(100)]
    Rig(broker, "orders", tmp_path).send([json.dumps(each).encode() for each in orders])
    assert subprocess.run([HEADRACE, "run", "headrace.yaml", "--until-end"]).returncode == 0

    for step in re.split(r"^\$ headrace ", "".join(examples(PAGE, "console")), flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        outcome = headrace(*shlex.split(command))
        assert (outcome.code, matches(shown, outcome.out)) == (0, True), outcome

    report = json.loads(headrace("inspect", "dataset/orders", "--json").out)
    assert (report["records"], report["shards"], report["expired_shards"]) == (75, 1, 0)
    assert [each["partition"] for each in report["partitions"]] == [0]
    assert report["changes"] == {
        "count": 3,
        "replayed_records": 10,
        "erased_records": 25,
        "erased_dead_letters": 0,
        "expired_records": 0,
        "expired_dead_letters": 0,
    }
    assert (
        headrace("inspect", "dataset/orders").line("Changes")
        == "Changes: 10 records replayed, 25 records erased"
    )


@both_formats
def test_everything_works_on_s3(s3, tmp_path, output, monkeypatch):
    store = {"path": s3.new_url(), "options": s3.options, "spool_dir": str(tmp_path / "spool")}
    orders = Orders(tmp_path, **output, **store)
    for key, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{key.upper()}", value)
    orders.write(range(5), days_old=9, bad={3})
    orders.write_many(4, first=5, bad={6, 7})
    under_way = orders.reader(shuffle=True)

    assert orders.retain(1).records == 4
    assert orders.replay().records == 2
    assert (
        headrace("compact", orders.location)
        .line("Merged")
        .startswith("Merged 5 shards with 20 records into 1.")
    )
    assert headrace("erase", orders.location, "--by", "user", "--value", "user-1").code == 0

    left = [id for id in range(5, 25) if id % 5 != 1]
    orders.assert_sound(left)
    assert orders.files_that_hold("user-1") == []
    assert sorted(ids_of(under_way)) == [id for id in left if id != 7]


def test_what_the_first_release_wrote_can_be_changed_and_that_release_then_refuses_it(tmp_path):
    root = shutil.copytree(rides.FOLDER, tmp_path / "copy") / rides.TOPIC
    before = read(root)
    assert (
        headrace("replay", root.with_name("headrace.yaml"), rides.TOPIC).line("Still")
        == "Still bad: 1 truncated."
    )
    assert headrace("compact", root).code == 0
    assert read(root) == before
    assert headrace("erase", root, "--by", "driver", "--value", "driver-1").code == 0
    assert read(root) == [row for row in before if row["driver"] != "driver-1"]
    assert headrace("verify", root).code == 0

    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "service"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the source has no git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(tmp_path, filter="data")
    datasets = [root, *(each.parent for each in trips.FOLDER.glob("*/*/_features"))]
    program = (
        "import sys; from headrace.shards.dataset import Dataset\n"
        "for path in sys.argv[1:]:\n"
        "    try: print(Dataset(path).topic)\n"
        "    except Exception as error: print(error)"
    )
    command = [sys.executable, "-c", program, rides.FOLDER / rides.TOPIC, *datasets]
    lines = subprocess.run(
        command, cwd=tmp_path / "service", capture_output=True, text=True
    ).stdout.splitlines()
    assert lines[0] == rides.TOPIC
    assert [line.endswith("up to format 1. Upgrade Headrace") for line in lines[1:]] == [True] * len(datasets)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--by", "usr", "--value", "a"], "has no feature 'usr'; did you mean 'user'?"),
        (["--by", "price", "--value", "1"], "'price' is float32 or null in"),
        (["--by", "id", "--value", "1", "--value", "secret"], "'id' holds integers, and value 2 is not one"),
        (["--by", "user", "--value", ""], "from 1 to 1,024 characters"),
        (["--by", "user"], "either --value or --values"),
        (["--by", "user", "--values", "absent.txt"], "cannot read absent.txt: No such file"),
        (["absent", "--by", "user", "--value", "user-1"], "there is no dataset at"),
    ],
)
def test_a_mistake_in_an_erasure_changes_nothing(orders, arguments, error):
    orders.write(range(5))
    outcome = headrace("erase", orders.path, *arguments)
    assert (outcome.code, error in outcome.err, "secret" in outcome.err) == (2, True, False), outcome
    assert orders.dataset().change == 0


def test_erase_says_what_it_could_not_search_and_goes_on_past_damage(orders, monkeypatch):
    monkeypatch.setattr(maintenance, "_SECONDS_PER_LINE", 0)
    orders.write_many(3, bad={2})
    damaged = orders.path / orders.files()[0]
    damaged.write_bytes(damaged.read_bytes()[:-1])

    outcome = headrace("erase", orders.path, "--by", "id", "--value", "6", "--value", "11", "--value", "99")

    assert outcome.code == 1
    assert outcome.lines == [
        f"{orders.path}: erased 2 rows from 2 shards, and 0 dead letters.",
        "No row has 1 of the 3 values.",
        "Dead letters that cannot be searched for a number: 1. --all-dead-letters removes them.",
    ]
    assert "Searching shards: 2 of 2\n" in outcome.err
    assert (
        f"may still hold the values. Restore each from a backup, or delete it and lose what it holds. "
        f"Then run this again:\n{damaged}" in outcome.err
    )
    damaged.unlink()
    assert headrace("erase", orders.path, "--by", "id", "--value", "6").code == 0


def test_erase_warns_of_a_join_that_was_left_out(offline):
    for role, rows in {"clicks": [], "customers": [], "impressions": [impression(1)]}.items():
        offline.store(role, rows)
    offline.run_join()
    impressions = offline.path.with_name("impressions")
    warning = headrace("erase", impressions, "--by", "id", "--value", "1").err
    assert warning.startswith(f"warning: {offline.path} is joined from impressions")
    both = headrace("erase", offline.path, impressions, "--by", "id", "--value", "1")
    assert (both.err, both.lines[-1]) == (
        "",
        f"{offline.path}: erased 1 row from 1 shard, and 0 dead letters.",
    )


def damage_merged_file(root):
    next(root.glob("data/change-*")).unlink()


def bring_back_retired_file(root):
    shutil.copy(min(root.glob("_retired/data/*")), root / "data")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (
            damage_merged_file,
            r"data/change-0000000002-00000.tfrecord is missing, and no change has retired it",
        ),
        (bring_back_retired_file, r"data/00000-0000000001.tfrecord was retired by change 1, and is back"),
        (lambda root: next(root.glob("data/00000*")).unlink(), r"is missing, though older shards"),
        (lambda root: (root / "_changes/0000000001.json").unlink(), r"_changes/0000000001.json is missing"),
        (
            lambda root: (root / "_changes/0000000002.json").write_text("{"),
            r"_changes/0000000002.json is damaged",
        ),
        (
            lambda root: edit(root / "_changes/0000000002.json", lambda change: change["shards"].pop()),
            r"_changes/0000000002.json has shards whose records do not add up",
        ),
        (
            lambda root: edit(
                root / "_summaries/changes/0000000002.json",
                lambda each: each["partitions"][0]["shards"].pop(),
            ),
            r"_summaries/changes/0000000002.json does not match the logs",
        ),
    ],
)
def test_verify_tells_what_was_retired_from_what_is_missing(orders, damage, problem):
    orders.write(range(5), days_old=9)
    orders.write_many(4, first=5)
    orders.retain(1)
    orders.compact()
    orders.write([25])
    sound = headrace("verify", orders.path)
    assert (sound.code, sound.lines[1:3]) == (
        0,
        ["Changes: 2, which retired 5 files", "Past `retain`: 5 rows and 0 dead letters"],
    )
    damage(orders.path)
    outcome = headrace("verify", orders.path)
    assert outcome.code == 1
    assert re.search(problem, outcome.out), outcome.out


@pytest.mark.parametrize(
    "deleted", [["_changes/0000000001.json"], ["_changes/*"], ["_changes/*", "_summaries/*/*"]]
)
def test_nothing_is_changed_or_purged_once_a_change_has_been_deleted(orders, deleted):
    orders.write_many(4)
    orders.compact()
    orders.write_many(2, first=20)
    for pattern in [*deleted, *["_summaries/*/*"] * (deleted[0] != "_changes/*")]:
        for path in orders.path.glob(pattern):
            path.unlink()
    before = orders.files() + orders.files("_retired")
    for command in (orders.compact, lambda: orders.erase("user-1"), lambda: orders.retain(1)):
        with pytest.raises(DamagedFile, match=r"_changes/0000000001\.json is missing"):
            command()
    assert orders.files() + orders.files("_retired") == before
    outcome = headrace("verify", orders.path)
    assert (outcome.code, "_changes/" in outcome.out, "stray" in outcome.out) == (1, True, False)
