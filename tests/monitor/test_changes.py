"""Topics and features that change while the service runs."""

from headrace.features.feature import DType, Feature, FeatureSet
from tests.monitor.scene import SPEED, Scene, Writer, decoded


def test_a_topic_can_come_and_go_in_the_middle_of_a_scrape():
    scene = Scene(topics={"cars": {"format": "example"}, "van.*": {"format": "example"}})
    scene.monitor.add_topic("van.a")
    scene.monitor.topics["van.a"].decoded(decoded(3))
    scene.run(1, read=2)
    for number, _ in enumerate(scene.monitor.registry.collect()):
        scene.monitor.add_topic(f"van.{number}")
    assert scene.metric("read_messages_total", topic="van.a") == 3
    scene.monitor.remove_topic("van.a")
    scene.run(1, read=2)
    labels = [sample.labels for family in scene.monitor.registry.collect() for sample in family.samples]
    assert {"cars", "van.0"} <= (topics := {each.get("topic") for each in labels}) and "van.a" not in topics
    assert [sample["messages"] for sample in scene.monitor.status()["history"]] == [5, 7]


def test_the_page_and_the_metrics_follow_a_new_features_version():
    scene, narrow = Scene(), FeatureSet(list(SPEED)[:2])
    wider = FeatureSet([*narrow, Feature("kg", "kg", DType.INT64)])
    columns = {"speed-present": [True], "speed": [1.0]}
    scene.topic.adopted(narrow, 0)
    scene.topic.adopted(wider, 1)
    scene.topic.decoded(decoded(1, columns, narrow))  # It was decoded just before the change.
    scene.topic.decoded(decoded(1, columns | {"kg": [7]}, wider))
    (topic,) = scene.monitor.status()["topics"]
    assert (topic["features_version"], topic["features"][-1]["name"], topic["messages"]) == (1, "kg", 2)
    assert scene.metric("feature_mean", topic="cars", feature="kg") == 7


def test_evolve_is_advised_only_while_it_is_off():
    for evolve in (False, True):
        scene = Scene(topics={"cars": {"format": "example", "evolve": evolve}})
        scene.topic.schemas(1, [Writer("7", ("kg",))])
        assert ("`evolve: true`" in scene.problems()["cars leaves out 1 field"]["advice"]) != evolve
