"""Reads a topic into packed batches, and keeps track of where they came from. None of it needs TensorFlow."""
