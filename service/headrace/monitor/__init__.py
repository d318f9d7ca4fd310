"""Metrics, probes, logs and the status page."""
