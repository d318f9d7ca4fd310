import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import urlopen

import pytest

from headrace.shards.dataset import Dataset
from tests.cli.desk import HEADRACE, Desk, headrace, without_notice
from tests.servers.process import wait_until

WITHOUT_TENSORFLOW = (
    "import sys; sys.modules.update(tensorflow=None, keras=None); from headrace.cli import main; main()"
)


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, without_notice(done.stderr)) == (0, "")
    return done.stdout


@contextmanager
def running(folder, *arguments):
    command = [HEADRACE, "demo", "--forever", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_runs_twice_in_one_folder_and_what_it_prints_runs_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HEADRACE_OUTPUT__PATH", str(tmp_path / "production"))
    first = output_of([sys.executable, "-c", WITHOUT_TENSORFLOW, "demo", "--output", "it's here"], tmp_path)
    second = output_of([HEADRACE, "demo", "--output", "it's here"], tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["run-1", "run-2"]
    assert all(re.search("Wrote 19,995 records .* 5 dead letters", each) for each in (first, second))
    shards = Dataset(tmp_path / "it's here/run-1/vehicles").shards()
    training = sum(shard.count for shard in shards if shard.split == "train")
    assert f"has {training:,} records in {-(-training // 256)} batches" in first
    assert re.search(r"^engine.rpm +float32 +\(256,\)  ([\d.]+ ){4}", first, re.M)
    assert re.search(r"^failing .* int64 +\(256,\)  ([01] ){4}\.\.\.\n\Z", first, re.M)
    assert float(re.search(r"not seen: ([\d.]+)%", second)[1]) > 90  # Always "sound" would score 70.

    monkeypatch.chdir(tmp_path)
    command, code = re.search(r"^headrace (inspect .*?)$.*^(import .*?)\n\n", first, re.S | re.M).groups()
    assert headrace(*shlex.split(command)).line("19,995 records")
    exec(code, {})
    assert [len(each.split()) for each in re.findall(r"\[(.*?)\]", capsys.readouterr().out)] == [5, 5]


def test_forever_serves_its_status_and_commits_when_stopped(tmp_path):
    with running(tmp_path) as process:
        url = next(line.split()[-1] for line in process.stdout if line.startswith("Status page"))

        def has_records():
            with urlopen(url.rstrip("/") + "/metrics") as page:
                return re.search(r"^headrace_decoded_records_total\S* [1-9]", page.read().decode(), re.M)

        wait_until(has_records, "records")
        process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
        assert process.wait() == 0
    records = sum(shard.count for shard in Dataset(tmp_path / "headrace-demo/run-1/vehicles").shards())
    assert records and f"Wrote {records:,} records" in printed


def test_send_to_makes_the_topic_and_feeds_it_until_stopped(tmp_path, kafka, registry, topic):
    desk = Desk(tmp_path, kafka, f"{topic}-other", registry=registry)
    desk.topic, desk.partitions, desk.settings["topics"] = topic, 6, {topic: {}}
    with running(tmp_path, "--send-to", desk.config) as process:
        wait_until(lambda: topic in kafka.admin.list_topics(timeout=60).topics and desk.values(), "messages")
        process.terminate()
        assert process.wait() == 0
        sent = len(desk.values())
        assert process.stdout.read() == f"Sent {sent:,} messages to {topic}.\n"
    desk.ingest()
    found = json.loads(headrace("inspect", tmp_path / "out" / topic, "--json").out)
    assert found["records"] + sum(each["count"] for each in found["dead_letters"]) == sent
    assert len(found["partitions"]) == 6


@pytest.mark.parametrize("settings", [{"format": "json"}, {"framing": "none"}])
def test_send_to_refuses_a_topic_that_could_not_read_it(tmp_path, broker, registry, settings):
    desk = Desk(tmp_path, broker, registry=registry)
    desk.use_schema("long", **settings)
    outcome = headrace("demo", "--send-to", desk.config)
    assert (outcome.code, desk.values()) == (2, []) and f"topics.events.{next(iter(settings))}" in outcome.err


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    outcome = headrace("demo", "--output", tmp_path / "file")
    assert outcome.code == 1 and "choose a folder with --output" in outcome.err
