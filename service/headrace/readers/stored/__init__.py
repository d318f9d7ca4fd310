"""Reads batches from a dataset's shards."""
