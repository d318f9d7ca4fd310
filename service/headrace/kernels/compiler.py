"""Numba's compiler, without the work that it repeats, since a first run waits for it.

Left alone, Numba fully optimizes each helper and makes machine code of it, and does both again in every
caller. Here a helper stops at LLVM's IR, and only kernels become machine code. Other users of Numba in the
process are not affected.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, Flags
from numba.core.registry import CPUDispatcher

logger = logging.getLogger(__name__)


class KernelCompiler(Compiler):  # type: ignore[misc]
    """Numba runs it only for a kernel that is not in the cache."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _announce()
        _cache_lookups(self.state)
        return super().compile_extra(function)


class HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        _cache_lookups(self.state)
        return super().compile_extra(function)._replace(entry_point=_entry_point(function))


class HelperDispatcher(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Numba would compile again for each constant argument. LLVM folds them anyway, once it inlines."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, result: Any) -> None:
        self.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result


@cache
def _announce() -> None:
    logger.info("Compiling kernels for this machine. Later runs load them from a cache.")


def _cache_lookups(state: Any) -> None:
    state.flags = _FixedFlags(state.flags)
    state.typingctx = _OperatorCache(state.typingctx)


def _entry_point(helper: Callable[..., Any]) -> Callable[..., None]:
    """Stands in for the machine code. Numba finds the IR of each signature by it."""

    def refuse(*_: object) -> None:
        raise TypeError(f"{helper.__name__} is a helper, which only a kernel can call")

    return refuse


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The IR of one helper, without that of the helpers that it calls."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self._callees: list[_HelperLibrary] = []

    def add_linking_library(self, library: JITCodeLibrary) -> None:
        if isinstance(library, _HelperLibrary):
            self._callees.append(library)
        else:
            super().add_linking_library(library)

    def _optimize_final_module(self) -> None:
        """Left to the kernel. The passes over each function stay: without them kernels ran 10-30% slower."""

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """With all that it calls. Only a kernel asks, so the helpers between do not each hold a copy."""
        module = super()._get_module_for_linking().clone()
        for callee in self._descendants():
            module.link_in(JITCodeLibrary._get_module_for_linking(callee), preserve=True)
        return module

    def _descendants(self) -> Iterator["_HelperLibrary"]:
        """Each after its caller, since the linker drops a function that nothing calls yet."""
        for callee in dict.fromkeys(self._callees):
            yield callee
            yield from callee._descendants()


class _FixedFlags(Flags):  # type: ignore[misc]
    """Numba lists its flags anew to look up each operator, which took a fifth of the time."""

    def values(self) -> dict[str, Any]:
        return self._listed

    @cached_property
    def _listed(self) -> dict[str, Any]:
        return dict(super().values())


class _OperatorCache:
    """A typing context that works out the signature of an operator once for the same types."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if getattr(getattr(function, "typing_key", function), "__module__", None) == "_operator":
            return _operator_signature(self._context, function, tuple(args))
        return self._context.resolve_function_type(function, args, kws)


@cache
def _operator_signature(context: Any, operator: Any, args: tuple[Any, ...]) -> Any:
    return context.resolve_function_type(operator, args, {})
