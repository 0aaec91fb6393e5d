"""How probode's numerical code is compiled and cached.

Compiled code allocates nothing: Python hands it arrays. That removes Numba's reference
counting from the inner loops, and lets threads and GPUs run the same source.
"""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba.core import event
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import overload, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

int64: Any = numba.int64
uint64: Any = numba.uint64

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_REORDERING = {"contract", "reassoc", "nsz"}  # sums may vectorise; NaN keeps its meaning
_IMPORT = re.compile(r"^from (probode[\w.]*) import (\w*)", re.MULTILINE)


class _LinkOnly(JITCodeLibrary):
    """Code that only entry points call. They optimise it and make machine code of it when they link it.

    Numba would do both at every level of calls as well, which doubles the time to compile.
    """

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy for the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "private"  # so that the optimiser drops it
        super()._optimize_final_module()


class _Whole(JITCodeLibrary):
    """An entry point. What it links is made private to it, so that calls shed the arguments they ignore.

    "internal" would not do: the loader binds other code's calls to such a function by its name.
    """

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = "private"
        super()._optimize_final_module()


class _EntryCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *rest: Any) -> None:
        library = _Whole(target_context.codegen(), "entry")
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *rest)


class _InnerCompiler(Compiler):
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _LinkOnly(target_context.codegen(), "inner"), *rest)


def register(function: Function, on_cpu: Callable[..., Any], reorder: bool, inline: bool) -> Function:
    """Let compiled code call `function`; the CPU runs `on_cpu` in its place."""
    # Both flags are always stated, or a function would inherit them from its first caller.
    flags = {"fastmath": reorder and _REORDERING, "forceinline": inline}
    options: Any = _OPTIONS | flags | {"pipeline_class": _InnerCompiler, "no_cpython_wrapper": True}
    overload(function, jit_options=options, strict=False, target="cpu")(lambda *args, **kwargs: on_cpu)
    return cast(Function, register_jitable(function))


def compiled(function: Function) -> Function:
    """Make `function` callable from compiled code, with IEEE arithmetic as written."""
    return register(function, function, reorder=False, inline=False)


def vectorised(function: Function) -> Function:
    """Like `compiled`, for linear algebra whose sums may be reordered."""
    return register(function, function, reorder=True, inline=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, for hot functions whose arguments, copied word by word, cost more than their work."""
    return register(function, function, reorder=False, inline=True)


def entry_point(function: Function) -> Function:
    """Compile `function` for calls from Python: cached on disk, and run without the GIL."""
    # Numba names its cache files after the function, and does not notice a changed callee.
    function.__qualname__ += "_" + _digest(function.__module__)
    dispatcher = numba.njit(nogil=True, pipeline_class=_EntryCompiler, **_OPTIONS)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        _Announcer.where = "no cache folder is writable: set NUMBA_CACHE_DIR to keep the result"
    return cast(Function, dispatcher)


@compiled
def span(start: int, stop: int) -> range:
    """`range` over unsigned indices, which spare Numba the test for negative ones."""
    return range(uint64(start), uint64(stop))


def _digest(module: str) -> str:
    """A hash of the source of `module` and of all the probode modules that it imports."""
    modules = [module]
    for name in modules:
        modules += (imported for imported in _read(name)[1] if imported not in modules)
    return hashlib.sha256(b"".join(_read(name)[0] for name in modules)).hexdigest()[:10]


@cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A hash of one module's source, and the modules that it imports. Packages hold no compiled code."""
    source = Path(sys.modules[module].__file__ or "").read_text(encoding="utf-8")
    names = (name for origin, first in _IMPORT.findall(source) for name in (origin, f"{origin}.{first}"))
    imported = [name for name in names if name in sys.modules and not hasattr(sys.modules[name], "__path__")]
    return hashlib.sha256(source.encode()).digest(), imported


class _Announcer(event.Listener):
    """Explains the pause on stderr. Numba reports a compilation only when its cache misses."""

    where = "the result is cached on disk"
    announced = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.announced and compilation.data["dispatcher"].py_func.__module__.startswith("probode"):
            self.announced = True
            print(
                f"probode: compiling code for its first use, up to half a minute; {self.where}.",
                file=sys.stderr,
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _Announcer())
