"""Protobuf: descriptors compile to a plan, and a kernel runs it."""
