"""The scalars and arrays that stand in for t and y while a function is traced.

A symbolic array is a NumPy array of slots. Slicing, views, broadcasting and item assignment
are done by NumPy on those slots, so they mean exactly what they mean on numbers.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from probode.field import tape
from probode.field.recorder import Recorder, Slots

_MAX_OBJECTS = 2000  # beyond this, tracing an array entry by entry costs more than it saves

_SCALARS, SEQUENCES = (float, int), (list, tuple)


def symbol(recorder: Recorder, slots: Slots) -> Any:
    if type(slots) is int:
        return Symbol(recorder, slots)
    return SymbolArray(recorder, slots) if slots.ndim else Symbol(recorder, int(slots))


def condition(recorder: Recorder, slots: Slots) -> Any:
    return ConditionArray(recorder, slots) if np.ndim(slots) else Condition(recorder, int(slots))


def is_boolean(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


def slots_of(recorder: Recorder, value: Any) -> Slots:
    """The slots of symbols, numbers or nested sequences of both."""
    if isinstance(value, Symbol):
        if value.recorder is not recorder:
            recorder.refuse("it uses a symbol left over from another trace")
        return value.slots
    if isinstance(value, _SCALARS):
        return recorder.constant(float(value))
    if isinstance(value, SEQUENCES):
        return np.array([slots_of(recorder, entry) for entry in value], np.intp)
    array = np.asarray(value)
    if array.dtype == object and (array.ndim or isinstance(array.item(), Symbol)):
        return slots_of(recorder, array.tolist())
    if array.dtype.kind not in "biuf" or isinstance(value, np.matrix | np.ma.MaskedArray):
        kind = "complex numbers" if array.dtype.kind == "c" else f"a {type(value).__name__}"
        recorder.refuse(f"it computes with {kind}")
    return recorder.constants(array.astype(float)) if array.ndim else recorder.constant(float(array))


def _arithmetic(operation: int, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        recorder = self.recorder
        left, right = self.slots, slots_of(recorder, other)
        slots = recorder.emit(operation, right, left) if reflected else recorder.emit(operation, left, right)
        return Symbol(recorder, slots) if type(slots) is int else SymbolArray(recorder, slots)

    return method


def _comparison(operation: int, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    compare = _arithmetic(operation, reflected)

    def method(self: "Symbol", other: Any) -> Any:
        self.recorder.has_switches = True
        return condition(self.recorder, compare(self, other).slots)

    return method


def _via(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: self.rules[function](other, self)
    return lambda self, *others: self.rules[function](self, *others)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "SymbolArray", other: Any) -> "SymbolArray":
        self[...] = self.rules[function](self, other)
        return self

    return method


class Symbol:
    """A real scalar whose arithmetic is recorded."""

    __slots__ = ("recorder", "slots")
    rules: ClassVar[dict[Any, Callable[..., Any]]] = {}  # NumPy function -> its symbolic version
    dtype: np.dtype = np.dtype(float)
    like = staticmethod(symbol)  # makes a symbol of the same dtype

    def __init__(self, recorder: Recorder, slots: Slots) -> None:
        self.recorder, self.slots = recorder, slots

    __add__ = __radd__ = _arithmetic(tape.ADD)
    __mul__ = __rmul__ = _arithmetic(tape.MULTIPLY)
    __sub__, __rsub__ = _arithmetic(tape.SUBTRACT), _arithmetic(tape.SUBTRACT, True)
    __truediv__, __rtruediv__ = _arithmetic(tape.DIVIDE), _arithmetic(tape.DIVIDE, True)
    __lt__, __gt__ = _comparison(tape.LESS), _comparison(tape.LESS, True)
    __le__, __ge__ = _comparison(tape.LESS_EQUAL), _comparison(tape.LESS_EQUAL, True)
    __eq__, __ne__ = _comparison(tape.EQUAL), _via(np.not_equal)  # type: ignore[assignment]
    __pow__, __rpow__ = _via(np.power), _via(np.power, True)
    __mod__, __rmod__ = _via(np.remainder), _via(np.remainder, True)
    __floordiv__, __rfloordiv__ = _via(np.floor_divide), _via(np.floor_divide, True)
    __matmul__, __rmatmul__ = _via(np.matmul), _via(np.matmul, True)
    __and__ = __rand__ = _via(np.logical_and)
    __or__ = __ror__ = _via(np.logical_or)
    __xor__ = __rxor__ = _via(np.logical_xor)
    __copy__, __round__ = _via(np.copy), _via(np.round)
    __abs__, __invert__, __pos__ = _via(np.absolute), _via(np.logical_not), _via(np.copy)
    __floor__, __ceil__ = _via(np.floor), _via(np.ceil)

    def __neg__(self) -> Any:
        return symbol(self.recorder, self.recorder.emit(tape.SUBTRACT, tape.ZERO_SLOT, self.slots))

    def __deepcopy__(self, memo: Any) -> Any:
        return +self

    def __bool__(self) -> bool:
        return self.recorder.decide(np.asarray(self.slots).item())

    def __float__(self) -> float:
        self.recorder.wants_buffers = True
        self.recorder.refuse("it needs t or y as a plain number, where the tracer cannot follow")

    __int__ = __index__ = __complex__ = __hash__ = __float__  # type: ignore[assignment]

    def __format__(self, specification: str = "") -> str:
        self.recorder.formatted = True  # harmless only in the message of an exception
        return "<traced value>"

    __repr__ = __format__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        rule = self.rules.get(ufunc) or self.rules.get(ufunc.__name__)
        chosen = options.pop("where", None) if out is not None else None
        if rule is None or options or method not in ("__call__", "outer"):
            self.recorder.refuse(f"it calls {ufunc.__name__} in a way that is not traced")
        if method == "outer":
            inputs = np.reshape(inputs[0], np.shape(inputs[0]) + (1,) * np.ndim(inputs[1])), inputs[1]
        result = rule(*inputs)
        if out is None:
            return result
        out[...] = result if chosen is None else self.rules[np.where](chosen, result, out)
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in self.rules:
            self.recorder.refuse(f"it calls {function.__module__}.{function.__name__}, which is not traced")
        if (out := kwargs.pop("out", None)) is not None:
            out[...] = self.rules[function](*args, **kwargs)
            return out
        return self.rules[function](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Methods are NumPy's functions; an object array also looks for `sin` and its like here."""
        function = np.__dict__.get(name)
        if not callable(function) or function not in self.rules:
            raise AttributeError(f"the attribute `{name}` is not traced")
        if name in ("shape", "ndim", "size", "real"):
            return function(self)
        return lambda *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)

    def item(self) -> "Symbol":
        return Symbol(self.recorder, np.asarray(self.slots).item())

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if np.dtype(dtype) == np.bool_:
            return self != 0
        if np.dtype(dtype) != float:
            self.recorder.refuse(f"it converts to {np.dtype(dtype)}")
        return +self if copy else self


class SymbolArray(Symbol):
    __slots__ = ()

    __iadd__, __isub__, __ipow__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.power)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __imod__, __ifloordiv__ = _in_place(np.remainder), _in_place(np.floor_divide)
    __iand__, __ior__ = _in_place(np.logical_and), _in_place(np.logical_or)

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[Any]:
        rows = self.slots.tolist() if self.slots.ndim == 1 else self.slots
        return iter([self.like(self.recorder, row) for row in rows])

    def __getitem__(self, index: Any) -> Any:
        slots = self.slots[index]
        if type(slots) is np.ndarray and slots.ndim:
            return SymbolArray(self.recorder, slots)
        return Symbol(self.recorder, int(slots))

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is ConditionArray and np.ndim(value) == 0:  # a mask of the leading axes
            mask = index.reshape(index.shape + (1,) * (self.ndim - index.ndim))
            index, value = ..., self.rules[np.where](mask, value, self)
        self.slots[index] = slots_of(self.recorder, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if self.slots.size > _MAX_OBJECTS or (dtype is not None and np.dtype(dtype) != object):
            float(self)
        objects = np.empty(self.slots.size, object)
        objects[:] = [self.like(self.recorder, slot) for slot in self.slots.ravel().tolist()]
        objects.flags.writeable = False  # a write would be lost on this copy
        return objects.reshape(self.slots.shape)

    @property
    def T(self) -> "SymbolArray":
        return self.like(self.recorder, self.slots.T)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self.like(self.recorder, self.slots.reshape(*shape, **options))

    def flatten(self, order: Any = "C") -> "SymbolArray":
        return self.like(self.recorder, self.slots.flatten(order))

    def fill(self, value: Any) -> None:
        self[...] = value

    def tolist(self) -> list[Any]:
        return list(np.asarray(self).tolist())


class Condition(Symbol):
    """A truth value, held as 0 or 1."""

    __slots__ = ()
    dtype = np.dtype(bool)
    like = staticmethod(condition)

    def __add__(self, other: Any) -> Any:
        if not is_boolean(other):
            return Symbol.__add__(self, other)
        if np.ndim(self) == np.ndim(other) == 0:
            self.recorder.refuse("it adds truth values, where Python counts and NumPy takes their `or`")
        return self | other

    def __mul__(self, other: Any) -> Any:
        product = Symbol.__mul__(self, other)
        return condition(self.recorder, product.slots) if is_boolean(other) else product

    __radd__, __rmul__ = __add__, __mul__

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return +self if np.dtype(dtype) == np.bool_ else self * 1.0


class ConditionArray(Condition, SymbolArray):
    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return condition(self.recorder, self.slots[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, np.not_equal(value, 0))
