"""Sends files to a topic, in that topic's format and framing."""
