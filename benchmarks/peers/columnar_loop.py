"""The best loop that a user could write by hand: confluent-kafka, pyruhvro and a tuned Parquet writer.

It trusts that every message is good and has the one schema. It keeps no log, and syncs nothing.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pyruhvro

from benchmarks.peers.consume_only import batches
from benchmarks.peers.job import Job, serve

_PREFIX_BYTES = 5
_GROUP_BATCHES = 32


def ingest(job: Job) -> int:
    (text,) = job.schemas.values()
    schema, folder = pyruhvro.avro_to_arrow_schema(text), Path(job.output, job.topic, "data")
    folder.mkdir(parents=True)
    # Headrace's own choices, which are quicker than pyarrow's defaults.
    dictionaries = [each.name for each in schema if each.type == pa.string()]
    statistics = [each.name for each in schema if pa.types.is_integer(each.type)]
    with pq.ParquetWriter(
        folder / "0.parquet", schema, use_dictionary=dictionaries, write_statistics=statistics
    ) as writer:
        held = []
        for messages in filter(None, batches(job)):
            held.append(pyruhvro.deserialize_array([each.value()[_PREFIX_BYTES:] for each in messages], text))
            if len(held) == _GROUP_BATCHES:
                writer.write_table(pa.Table.from_batches(held))
                held = []
        writer.write_table(pa.Table.from_batches(held, schema))
    return job.messages


if __name__ == "__main__":
    serve(ingest)
