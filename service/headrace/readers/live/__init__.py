"""Reads batches straight from a Kafka topic."""
