"""JSON: msgspec parses each message, and columns are gathered a field at a time."""
