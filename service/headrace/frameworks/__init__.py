"""Adapters from the readers to a framework. Every workaround for a framework is here."""
