from headrace.demo.clicks import events, run
from tests.cli.desk import headrace
from tests.demo.clicks_page import PAGE, PROJECT, run_commands, run_python
from tests.docs import examples


def test_the_page_runs_and_the_keras_model_learns(tmp_path, monkeypatch):
    run_commands(tmp_path, monkeypatch, "keras")
    run_python(tmp_path / "headrace-demo/run-1")


def test_the_page_shows_the_demos_config():
    assert examples(PAGE, "yaml") == [(PROJECT / "headrace.yaml").read_text()]


def test_with_no_framework_it_joins_and_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda _: None)
    monkeypatch.setattr(run, "configure_logging", lambda _: None)
    monkeypatch.setattr(events, "IMPRESSIONS", 200)
    outcome = headrace("demo", "--clicks", "--output", tmp_path)
    assert outcome.code == 0 and outcome.line("Wrote") and outcome.line("No model was trained")
    assert outcome.out.endswith("pip install torch\npython train.py torch\n")


def test_it_refuses_the_other_demos_options(tmp_path):
    for option in (["--forever"], ["--send-to", "headrace.yaml"]):
        outcome = headrace("demo", "--clicks", "--output", tmp_path, *option)
        assert outcome.code == 2 and "--clicks cannot" in outcome.err
    assert not list(tmp_path.iterdir())
