"""Gives a model, at serving time, the batches that it was trained on."""

from headrace.serving.decoder import message_decoder

__all__ = ["message_decoder"]
