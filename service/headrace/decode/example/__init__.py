"""Topics that already carry `tf.train.Example`."""
