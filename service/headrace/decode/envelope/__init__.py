"""Reads what Kafka Connect and Debezium put around a row."""
