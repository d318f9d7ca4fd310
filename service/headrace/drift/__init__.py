"""Samples a dataset, describes each feature, and compares that with an earlier description."""
