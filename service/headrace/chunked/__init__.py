"""Protobufs too large for one message or one file, in the format of TensorFlow's proto_splitter.

Only the names in `__all__` are public. The modules in this folder are internal.
"""

from headrace.chunked.files import read, read_from_bytes, read_partial, write
from headrace.chunked.merging import merge
from headrace.chunked.sending import produce
from headrace.chunked.splitting import split

__all__ = ["merge", "produce", "read", "read_from_bytes", "read_partial", "split", "write"]
