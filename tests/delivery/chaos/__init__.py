"""Three replicas on Apache Kafka under one fault after another. `python -m tests.delivery.chaos` runs it."""
