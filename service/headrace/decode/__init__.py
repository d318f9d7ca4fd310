"""From Kafka messages to a Batch: framings, the registry, and one folder per format."""
