"""The compiler leans on Numba's internals, so these show if a release of Numba undoes its savings."""

import pytest
from numba import types

from headrace.kernels.jit import helper, kernel


@helper
def scaled(value, factor):
    return value * factor


@helper
def doubled(value):
    return scaled(value, 2)


def test_a_helper_is_compiled_once_for_all_constants_and_never_to_machine_code(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    assert kernel(lambda value: scaled(value, 3) + doubled(value))(10) == 50
    assert scaled.signatures == [(types.int64, types.int64)]
    (result,) = scaled.overloads.values()
    assert not result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def test_python_cannot_call_a_helper():
    with pytest.raises(TypeError, match="doubled is a helper"):
        doubled(1)
