"""The tf.data side. Nothing below this layer imports TensorFlow."""
