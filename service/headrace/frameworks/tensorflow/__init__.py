"""Adapts the readers to tf.data."""
