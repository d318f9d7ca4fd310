"""A topic whose producers change their schemas, with a registry and a dataset."""

import json
import uuid

import headrace
from headrace.shards.dataset import Dataset
from headrace.shards.stores.local import LocalStore
from headrace.shards.verify import verify
from tests.decode.avro.generate import encode
from tests.decode.support import prefixed, save
from tests.ingest.rig import Rig


class Changing(Rig):
    def __init__(self, broker, topic, folder, registry, file_format):
        super().__init__(broker, topic, folder)
        self.registry = registry
        self.use_registry(registry)
        self.output["format"] = file_format

    def framed(self, schema, row, subject=None):
        return prefixed(self.register(self.registry, schema, subject), encode(schema, row))

    def write(self, schema, *rows, subject=None, **options):
        self.send([self.framed(schema, row, subject) for row in rows], **options)

    def write_json(self, schema, *rows):
        schema_id = self.registry.register(f"{self.topic}-value", json.dumps(schema), "JSON")
        self.send([prefixed(schema_id, json.dumps(row).encode()) for row in rows])

    def set_schema(self, schema):
        self.topic_settings["schema"] = str(save(self.folder, schema))

    def ingest(self, **settings):
        """With these settings from now on. Return the dataset's rows."""
        self.topic_settings |= settings
        self.kafka["group.id"] = (
            uuid.uuid4().hex
        )  # The embedded broker takes seconds to let a group join again.
        self.run_to_end()
        assert verify(LocalStore(self.path)).problems == []
        return self.rows()

    def rows(self, **options):
        """In the order of their ids, with None for a null."""
        rows = headrace.read_shards(self.path, **options).to_arrow().read_all().to_pylist()
        return sorted(rows, key=lambda row: row["id"])

    def column(self, name):
        return [row[name] for row in self.rows()]

    def numbers(self, name):
        """A time as it is stored."""
        return [each for batch in headrace.read_shards(self.path) for each in batch[name].tolist()]

    @property
    def versions(self):
        return list(Dataset(self.path).versions.values())
