"""One worker of a MultiWorkerMirroredStrategy. It prints the ids that it trained on, and its weight."""

import json
import sys

import tensorflow as tf

import headrace

strategy = tf.distribute.MultiWorkerMirroredStrategy()
config, topic, path = json.loads(sys.argv[1]), *sys.argv[2:]
with strategy.scope():
    weight = tf.Variable(0.0)


def step(batch):
    ids = tf.cast(batch["id"], tf.float32)
    total = tf.distribute.get_replica_context().all_reduce("sum", tf.reduce_sum(ids))
    return batch["id"], total


def epoch(make):
    def share(context):
        return make(
            shard=(context.input_pipeline_id, context.num_input_pipelines), features="id", batch_size=64
        )

    train_step, seen = tf.function(lambda batch: strategy.run(step, [batch])), []
    weight.assign(0)
    for batch in strategy.distribute_datasets_from_function(share):
        ids, total = train_step(batch)
        seen += ids.numpy().tolist()
        weight.assign_add(total)
    return {"ids": seen, "weight": float(weight.numpy())}


stored = epoch(lambda **options: headrace.shard_dataset(path, shuffle=True, seed=1, **options))
live = epoch(lambda **options: headrace.kafka_dataset(config, topic, **options))
print(json.dumps([stored, live]))
