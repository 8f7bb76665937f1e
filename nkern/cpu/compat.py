"""All that nkern takes from Numba's private names. tests/targets/test_compat.py notices when one moves."""

import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from nkern.core import cache

__all__ = ["NO_RUNTIME", "InliningCompiler", "c_function", "global_compiler_lock", "keep_in", "processor"]

NO_RUNTIME = {"_nrt": False}
"""The option that leaves out Numba's reference counting."""

_IDLE_PASSES = "inline_closure_likes", "inline_overloads", "nopython_rewrites"  # Kernels have no closures or arrays.


class _Library(JITCodeLibrary):
    """It is tidied and linked into its callers, but never reaches the execution engine."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes = binding.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(self._final_module, self._codegen._pass_builder())

    def _finalize_final_module(self) -> None:
        self._finalized = True


class InliningCompiler(Compiler):
    """For functions that are only ever inlined, and so need no machine code of their own.

    Numba's own pipeline would optimise and assemble a kernel again for each function that it lies inside.
    """

    def define_pipelines(self) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].name() not in _IDLE_PASSES]
        return [pipeline]


class _Entry(NullCache):
    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, signature: Any, context: Any) -> Any:
        code = cache.load(self._path)
        if code is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        cache.save(self._path, serialize.dumps(compiled._reduce()))


def keep_in(path: Path, function: Any) -> None:
    """Have Numba cache `function` in this entry of nkern's cache.

    Its own can load the wrong variant when two processes fill it, and misses edits to inlined helpers.
    """
    function._cache = _Entry(path)


def c_function(python: Callable[..., None], signature: Any, path: Path) -> Any:
    """`numba.cfunc`, cached at `path`."""
    function = CFunc(python, signature, {}, {"error_model": "numpy", **NO_RUNTIME})
    keep_in(path, function)
    function.compile()
    return function


def processor() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()
