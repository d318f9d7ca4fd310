import yaml

from tests.docs import examples
from tests.steps.support import impression, use_impressions, values


def test_the_examples_of_row_steps_and_serving(rig, capsys, monkeypatch):
    [settings], [program] = examples("docs/row-steps.md", "yaml"), examples("docs/serving.md", "python")
    use_impressions(rig, **yaml.safe_load(settings)["topics"]["impressions"])
    rig.broker.create_topic("impressions")
    rig.settings |= {
        "topics": {"impressions": rig.topic_settings},
        "output": {"path": str(rig.folder / "dataset")},
    }
    rig.send(values(impression(id, user=str(id)) for id in range(50)), topic="impressions")
    rig.run_to_end()
    monkeypatch.chdir(rig.write_config("headrace.yaml").parent)
    exec(program, {"value": values([impression(1)])[0]})
    assert [capsys.readouterr().out] == examples("docs/serving.md", "output")
