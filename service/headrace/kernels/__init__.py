"""What Numba kernels share.

Numba's disk cache misses a change to a helper in another file. So a kernel calls helpers from its own
file or from this folder alone, and the tests key the cache by this folder's contents.
"""
