"""Writes a dataset: ranges of messages become staged files, and then log entries."""
