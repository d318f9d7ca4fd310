"""Reads a dataset's shards into tensors."""
