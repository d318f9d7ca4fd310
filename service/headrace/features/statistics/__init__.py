"""Mergeable statistics of features, gathered from Batches."""
