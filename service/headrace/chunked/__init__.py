"""Chunked protobufs."""
