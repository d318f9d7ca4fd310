"""The consumer loop: assignment, rolling and shutdown."""
