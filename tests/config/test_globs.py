"""Globs in `topics`: how they are written, and how variables reach them."""

import pytest

from headrace.config import load_config
from headrace.errors import ConfigError
from headrace.kafka.properties import group_id

EXAMPLES = {"format": "example"}


def load(*entries):
    topics = dict.fromkeys(entries, EXAMPLES)
    return load_config({"kafka": {"bootstrap.servers": "x"}, "output": {"path": "out"}, "topics": topics})


@pytest.mark.parametrize(("glob", "word"), [("shop.*", "SHOP"), ("*.my-orders", "MY_ORDERS"), ("*", "*")])
def test_a_variable_names_a_glob_without_its_wildcards(monkeypatch, glob, word):
    monkeypatch.setenv(f"HEADRACE_TOPICS__{word}__START", "latest")
    config = load(glob)
    assert (list(config.topics), config.topic("shop.my-orders").start) == ([glob], "latest")


def test_a_variable_prefers_an_exact_name(monkeypatch):
    monkeypatch.setenv("HEADRACE_TOPICS__SHOP__START", "latest")
    config = load("shop.*", "shop")
    assert (config.topic("shop").start, config.topic("shop.a").start) == ("latest", "earliest")


@pytest.mark.parametrize("topic", ["shop.orders", "shop.public.order_items", "shop.eu-1"])
def test_a_variable_for_one_topic_of_a_glob_keeps_the_globs_other_settings(monkeypatch, topic):
    word = topic.upper().replace(".", "_").replace("-", "_")
    monkeypatch.setenv(f"HEADRACE_TOPICS__{word}__START", "latest")
    monkeypatch.setenv(f"HEADRACE_TOPICS__{word}__FOLDERS", "day")
    monkeypatch.setenv("HEADRACE_TOPICS__SHOP__ON_ERROR", "skip")
    config = load("shop.*")
    own, other = config.topic(topic), config.topic(f"{topic}2")
    assert (own.format, own.start, own.folders, own.on_error) == ("example", "latest", "day", "skip")
    assert (other.start, other.folders, other.on_error) == ("earliest", "none", "skip")
    assert config.topic_names == []


def test_the_default_group_does_not_depend_on_the_topics():
    assert group_id(load("shop.*")) == group_id(load("shop.orders"))


@pytest.mark.parametrize("line", ["*: {}", "*.orders: {}", "*-secret: {}", "[*secret]"])
def test_an_unquoted_star_is_explained_and_not_quoted(tmp_path, line):
    (tmp_path / "c.yaml").write_text(f"kafka: {{bootstrap.servers: x}}\ntopics:\n  {line}\n")
    with pytest.raises(ConfigError, match=r'line 3: .* in quotes, as in "\*\.orders"$') as caught:
        load_config(tmp_path / "c.yaml")
    assert "secret" not in str(caught.value).partition("line 3")[2]
    (tmp_path / "c.yaml").write_text('kafka: {bootstrap.servers: x}\ntopics: {"*.orders": {format: example}}')
    assert load_config(tmp_path / "c.yaml").entry_for("eu.orders") == "*.orders"
