from tests.training.conftest import fleet, fleets, kafka_trips, trips  # noqa: F401
