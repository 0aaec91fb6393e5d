"""A copy of the user's function that symbols can pass through.

`math.sin`, `float` and `np.zeros` insist on numbers, so the copy sees stand-ins for them among its
globals, closure, arguments and attributes. No module is patched, and what the copy writes stays here.
A function whose effects outlive a call is refused, since a tape would not repeat them.
"""

import builtins
import copy
import dis
import sys
from collections import deque
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from probode.arrays import Floats, Indices
from probode.field import tape
from probode.field.recorder import Recorder
from probode.field.stand_ins import ARRAY_MAKERS, STAND_INS, Float, SparseMatrix, make_writable
from probode.field.symbols import SymbolArray
from probode.field.tables import Interpolator

_LIBRARIES = {"numpy", "scipy", "numba", "torch", "pandas", "jax", "probode", *sys.stdlib_module_names}
# What these give or do differs from call to call.
_OUTSIDE = {"random", "time", "os", "_io", "logging", "warnings", "threading", "_thread", "queue", "tqdm"}
_REPLACED_BUILTINS = ("float", "min", "max", "print", "open", "isinstance", "type")
_PLAIN = {float, int, bool, str, type(None), np.float64}
_CONTAINERS = (tuple, list, set, dict, deque)
_MAX_ADMITTED = 10_000  # entries of a container; a longer one is taken for data
_KEEPS_STATE = "it keeps state between calls"


class Sandbox:
    """With `buffers`, arrays of floats become symbols too, so that the function can write into them."""

    def __init__(self, recorder: Recorder, buffers: bool) -> None:
        self.recorder, self._with_buffers = recorder, buffers
        self._copies: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id taken
        self._watched: list[tuple[Any, list[Any]]] = []
        self._buffers: list[tuple[Floats, Indices, Indices]] = []  # the array, its slots now and at first
        self._overwritten: list[Indices] = []
        self._results: list[Any] = []

    def admit(self, value: Any) -> Any:
        """The sandbox's version of `value`."""
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, value)  # ends cycles
            self._copies[id(value)] = (value, self._copy(value))
        return self._copies[id(value)][1]

    def end_call(self, outputs: Indices | None) -> None:
        """Refuse a function that has changed a container, and restore the buffers for the next path."""
        for container, before in self._watched:
            now = _contents(container)
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                self.recorder.refuse(_KEEPS_STATE)
        for array, slots, first in self._buffers:
            if (written := slots != first).any():
                if sum(np.may_share_memory(array, other) for other, *_ in self._buffers) > 1:
                    self.recorder.refuse("it writes into arrays that overlap")
                self._overwritten.append(first[written])
                slots[...] = first
        if self._buffers and outputs is not None:
            self._results.append(outputs)

    def check_buffers(self, code: Indices) -> None:
        """A buffer is scratch space only if no path reads what an earlier call left in it."""
        if self._overwritten:
            read = np.concatenate([code[:, tape.LEFT], code[:, tape.RIGHT], *self._results])
            if np.isin(np.concatenate(self._overwritten), read).any():
                self.recorder.refuse(_KEEPS_STATE)

    def _watch(self, container: Any) -> Any:
        self._watched.append((container, _contents(container)))
        return container

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if self._with_buffers and id(value) in ARRAY_MAKERS:
            return partial(make_writable, value, self.recorder)
        if id(value) in STAND_INS:
            return partial(STAND_INS[id(value)], self.recorder)
        if kind is FunctionType and _is_users(value):
            return self._copy_function(value)
        if kind is np.ufunc:
            return value
        if kind is np.ndarray:
            return self._copy_array(value)
        if value is float or value is np.float64:
            return Float()
        if isinstance(value, _CONTAINERS):
            return self._copy_container(value)
        if outside := _outside_source(value):
            self.recorder.refuse(f"it uses {outside}, which must run at every call")
        if kind is ModuleType:
            return _Module(self, value)
        if kind is MethodType and _is_users(value):
            return MethodType(self.admit(value.__func__), self.admit(value.__self__))
        if kind is BuiltinMethodType and isinstance(value.__self__, list | set | dict | deque):
            return getattr(self.admit(value.__self__), value.__name__)
        if kind is partial:
            return partial(self.admit(value.func), *self.admit(value.args), **self.admit(value.keywords))
        if isinstance(value, Dispatcher):
            return self.admit(value.py_func)
        if kind.__module__.startswith("scipy.sparse") and hasattr(value, "tocsr"):
            return SparseMatrix(value)
        if kind.__module__.startswith("scipy.interpolate") and callable(value):
            return Interpolator(value)
        if kind is SimpleNamespace or (_is_users(kind) and _has_plain_bases(kind)):
            return _Instance(self, value)
        return value

    def _copy_array(self, array: Any) -> Any:
        if self._with_buffers and array.dtype == float and array.ndim:
            slots = self.recorder.constants(array)
            self._buffers.append((array, slots, slots.copy()))
            return SymbolArray(self.recorder, slots)
        view = array.view()
        view.flags.writeable = False
        return view

    def _copy_container(self, value: Any) -> Any:
        kind, short = type(value), len(value) <= _MAX_ADMITTED
        if isinstance(value, tuple):
            make = tuple if kind is tuple else getattr(kind, "_make", None)
            return make(map(self.admit, value)) if make and short else value
        if kind is dict and short:
            return self._watch({key: self.admit(entry) for key, entry in value.items()})
        return self._watch(list(map(self.admit, value)) if kind is list and short else copy.copy(value))

    def _copy_function(self, function: FunctionType) -> FunctionType:
        names, imports, objection = _read_code(function.__code__)
        if objection:
            self.recorder.refuse(objection)
        source, namespace = function.__globals__, {"__builtins__": builtins.__dict__}
        if imports:
            namespace["__builtins__"] = builtins.__dict__ | {"__import__": self._import}
        for name in names:
            if name in source:
                namespace[name] = self.admit(source[name])
            elif name in _REPLACED_BUILTINS:
                namespace[name] = self.admit(builtins.__dict__[name])
        closure = function.__closure__ and tuple(
            [CellType(self.admit(cell.cell_contents)) for cell in function.__closure__]
        )
        twin = FunctionType(function.__code__, namespace, None, self.admit(function.__defaults__), closure)
        twin.__kwdefaults__ = self.admit(function.__kwdefaults__)
        if function.__dict__:
            twin.__dict__ = self.admit(function.__dict__)
        return twin

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        return self.admit(__import__(*args, **kwargs))


def is_sandboxed(frame: FrameType) -> bool:
    return "__name__" not in frame.f_globals


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _is_users(value: Any) -> bool:
    module = value.__module__ or ""
    return module.partition(".")[0] not in _LIBRARIES or module == "probode.problems"


def _outside_source(value: Any) -> str | None:
    """The name of the clock, random generator, file or iterator that `value` belongs to."""
    owner = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else value
    if type(owner) is ModuleType:
        module = owner.__name__
    elif hasattr(type(owner), "__next__"):
        return "an iterator or a file"
    else:
        module = (owner if type(owner) in (FunctionType, type) else type(owner)).__module__ or ""
    return module if module.partition(".")[0] in _OUTSIDE or module.startswith("numpy.random") else None


def _has_plain_bases(kind: type) -> bool:
    """Whether `_Instance` can stand in: a library's base class may need the real object."""
    return all(_is_users(base) or base.__module__ in ("abc", "typing") for base in kind.__mro__[:-1])


@lru_cache(maxsize=256)
def _read_code(code: CodeType, shared: Any = None) -> tuple[frozenset[str], bool, str | None]:
    """The globals that `code` reads, whether it imports, and why it cannot be traced, if that shows."""
    shared = code.co_freevars if shared is None else shared  # the cells that outlive a call
    names, imports, objection = set(), False, None
    for this, following in pairwise(dis.get_instructions(code)):
        if this.opname == "LOAD_GLOBAL":
            names.add(this.argval)
        elif this.opname == "IMPORT_NAME":
            imports = True
        elif this.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            this.opname == "STORE_DEREF" and this.argval in shared
        ):
            objection = f"{_KEEPS_STATE}, in `{this.argval}`"
        elif this.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            objection = "it catches exceptions, which a trace never raises"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _read_code(constant, shared)
            names, imports, objection = names | inner[0], imports or inner[1], objection or inner[2]
    return frozenset(names), imports, objection


class _Module:
    def __init__(self, sandbox: Sandbox, module: ModuleType) -> None:
        self._sandbox, self._module = sandbox, module

    def __getattr__(self, name: str) -> Any:
        return self._sandbox.admit(getattr(self._module, name))


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def _parts(instance: "_Instance") -> tuple[Sandbox, Any]:
    return object.__getattribute__(instance, "_parts")


class _Instance:
    """Reads the attributes of a user's object through the sandbox."""

    __slots__ = ("_parts",)

    def __init__(self, sandbox: Sandbox, original: Any) -> None:
        object.__setattr__(self, "_parts", (sandbox, original))

    def __getattribute__(self, name: str) -> Any:  # `__class__` too, for isinstance and super
        sandbox, original = _parts(self)
        return sandbox.admit(getattr(original, name))

    def __setattr__(self, name: str, value: Any) -> None:
        _parts(self)[0].recorder.refuse(f"{_KEEPS_STATE}, in `{name}`")

    def __eq__(self, other: Any) -> bool:
        return _parts(self)[1] == (_parts(other)[1] if type(other) is _Instance else other)

    def __hash__(self) -> int:
        return hash(_parts(self)[1])

    def __bool__(self) -> bool:
        return bool(_parts(self)[1])

    __call__, __getitem__, __len__ = map(_forwarded, ("__call__", "__getitem__", "__len__"))
    __iter__, __mul__, __matmul__ = map(_forwarded, ("__iter__", "__mul__", "__matmul__"))
