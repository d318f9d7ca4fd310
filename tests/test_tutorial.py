import pytest

from tests.docs import examples
from tests.transcripts import matches, replay, work_in

PAGE = "docs/tutorial.md"


def test_each_command_prints_what_the_page_shows(kafka, registry, tmp_path, monkeypatch):
    for name, language in [("headrace.yaml", "yaml"), ("train.py", "python")]:
        (tmp_path / name).write_text(*examples(PAGE, language))
    work_in(tmp_path, kafka, registry, monkeypatch)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # As on a terminal, so that prints and logs stay in order.

    *_, second_run, _, training = replay(PAGE)

    assert "committed" not in second_run
    assert float(training.split()[-1]) > 0.8  # Always saying "not failing" gives 0.7.


@pytest.mark.parametrize(
    ("shown", "is_match"),
    [
        ("a 1\nb 2\n", True),
        ("a ...\n...\n", True),
        ("...\na 1\nb 2\n", True),
        ("a 1\n", False),
        ("a 1\nb 3\n", False),
        ("a ... 2\n", False),
    ],
)
def test_only_an_ellipsis_may_differ(shown, is_match):
    assert matches(shown, "a 1\nb 2\n") == is_match
