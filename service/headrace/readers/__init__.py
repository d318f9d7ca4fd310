"""Reads a topic or a dataset for training, and keeps the reader's position. It knows no framework."""
