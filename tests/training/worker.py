"""One worker of a MultiWorkerMirroredStrategy. It runs the guide's loop, then an epoch of each dataset."""

import json
import sys
from functools import partial

import keras
import tensorflow as tf

import headrace
from tests.docs import examples

config, topic, path = json.loads(sys.argv[1]), *sys.argv[2:]
guide = {
    "tf": tf,
    "keras": keras,
    "headrace": headrace,
    "choice": {"features": "engine.*", "label": "failure"},
}
exec(examples("docs/training.md", "python")[-1].replace("dataset/car-sensors", path), guide)
assert guide["optimizer"].iterations.numpy() == 5
strategy = guide["strategy"]


def sum_over_workers(batch):
    return tf.distribute.get_replica_context().all_reduce("sum", tf.reduce_sum(batch["id"]))


def epoch(make):
    """The ids that this worker met, and the sum of everyone's."""

    def share(context):
        shard = (context.input_pipeline_id, context.num_input_pipelines)
        return make(shard=shard, features="id", batch_size=64)

    step, seen, total = tf.function(lambda batch: strategy.run(sum_over_workers, [batch])), [], 0
    for batch in strategy.distribute_datasets_from_function(share):
        seen += strategy.experimental_local_results(batch["id"])[0].numpy().tolist()
        total += int(step(batch))
    return {"ids": seen, "total": total}


stored = epoch(partial(headrace.shard_dataset, path, shuffle=True, seed=1))
live = epoch(partial(headrace.kafka_dataset, config, topic))
print(json.dumps([stored, live, guide["model"].get_weights()[0].tolist()]))
