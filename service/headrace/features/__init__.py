"""Features, the Batch that holds them, and what is computed from it."""
