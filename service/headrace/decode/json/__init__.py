"""JSON: msgspec parses each message, and columns are filled one field at a time."""
