"""Keeps the manual's general pages in step with the code."""

import re
import typing

import pytest
import yaml
from pydantic import TypeAdapter

from headrace.config import Config, FeaturesConfig, JoinConfig, RowSettings, TopicConfig, load_config
from headrace.config.service import _OWNED_PROPERTIES
from headrace.config.values import Section
from tests.docs import examples
from tests.needs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]


def table(page, heading):
    """The second cell of each row, by the first."""
    return dict(re.findall(r"^\| `([^`]+)` \|([^|]*)\|", section(page, heading), re.MULTILINE))


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (
            typing.get_args(field.annotation)
            if type(None) in typing.get_args(field.annotation)
            else [field.annotation]
        )
        if isinstance(kinds[0], type) and issubclass(kinds[0], Section):
            yield from keys(kinds[0], f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


@pytest.mark.parametrize("page", ["docs/features.md", "docs/avro.md"])
def test_python_examples(page):
    exec("\n".join(examples(page, "python")), {})


def test_yaml_examples():
    (least,), (features, key) = (
        examples("docs/configuration.md", "yaml"),
        examples("docs/features.md", "yaml"),
    )
    assert list(load_config(yaml.safe_load(least)).topics) == ["car-sensors"]
    assert FeaturesConfig(**yaml.safe_load(features)["features"]).overrides["speed"].fill == -1
    assert TopicConfig(**yaml.safe_load(key)).for_keys().framing == "confluent"
    for example in examples("docs/schema-changes.md", "yaml"):
        (topic,) = load_config(yaml.safe_load(least) | yaml.safe_load(example)).topics.values()
        assert topic.evolve or topic.other_types


@pytest.mark.parametrize(("heading", "model"), [("The service", Config), ("A topic", TopicConfig)])
def test_every_config_key_is_listed_with_its_default(heading, model):
    listed, fields = table("configuration.md", heading), dict(keys(model))
    assert listed.keys() == fields.keys()
    for key, field in fields.items():
        if shown := re.findall("`(.*)`", listed[key]) if "needed" not in listed[key] else None:
            if key != "subject":  # Its default depends on the topic.
                assert TypeAdapter(field.rebuild_annotation()).validate_python(shown[0]) == field.default, key
        else:
            assert field.is_required() == ("needed" in listed[key]), key
            assert field.is_required() or not field.default, key


def test_every_key_of_a_join_is_listed():
    own = dict(keys(JoinConfig)).keys() - dict(keys(RowSettings)).keys()
    assert table("configuration.md", "A join").keys() == own
    assert JoinConfig.model_fields["lateness_seconds"].default == 60


def test_the_properties_that_may_not_change():
    listed = {key: value.strip(" `") for key, value in table("configuration.md", "Kafka properties").items()}
    assert listed == {key: value for key, (value, _) in _OWNED_PROPERTIES.items()}


def test_every_folder_is_in_the_architecture():
    folders = {path.parent.name for path in ROOT.glob("service/headrace/*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", section("architecture.md", "The source"))) == folders


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                anchor
            )


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
