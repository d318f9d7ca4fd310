"""The decorators that compile a function."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from headrace.kernels.compiler import HelperCompiler, HelperDispatcher, KernelCompiler

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Reals = NDArray[np.float64]
Flags = NDArray[np.bool_]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Reference counting of array arguments would dominate small helpers, so kernels allocate nothing.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: _Function) -> _Function:
    """An entry point from Python. It releases the GIL and is cached on disk."""
    return cast(_Function, njit(cache=True, pipeline_class=KernelCompiler, **_OPTIONS)(function))


def gil_kernel(function: _Function) -> _Function:
    """A kernel that keeps the GIL, so that it can use kernels/objects.py."""
    return cast(
        _Function, njit(cache=True, pipeline_class=KernelCompiler, **_OPTIONS | {"nogil": False})(function)
    )


def helper(function: _Function) -> _Function:
    """A function that is inlined into kernels, and cannot be called from Python."""
    options = {"nopython": True, "forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(_Function, HelperDispatcher(function, targetoptions=options, pipeline_class=HelperCompiler))


def as_bytes(buffer: bytes | bytearray | memoryview | Bytes) -> Bytes:
    """A read-only view. Numba compiles again for a writable array, so every input comes through here."""
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)  # type: ignore[arg-type]
