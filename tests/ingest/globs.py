"""A rig whose config has a glob."""

from tests.ingest.rig import Rig, events, read_ids


class Shop(Rig):
    """Its topics are `<topic>.*`, and tests name them by the part after the dot."""

    def __init__(self, broker, topic, folder):
        super().__init__(broker, topic, folder)
        self.settings["topics"] = {f"{topic}.*": self.topic_settings}
        self.output["roll"] = {"age": "50ms"}

    def add(self, name, ids, schema_id=None):
        self.broker.create_topic(f"{self.topic}.{name}")
        self.send(events(ids, schema_id=schema_id), topic=f"{self.topic}.{name}")

    def datasets(self):
        folders = self.folder.glob(f"out/{self.topic}.*")
        return {each.suffix[1:]: sorted(read_ids(each.glob("data/*"))) for each in folders}
