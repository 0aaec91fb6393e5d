"""What a traced function sees in place of the functions that insist on numbers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from probode.field import array_rules, rules
from probode.field.recorder import Recorder
from probode.field.symbols import SEQUENCES, Symbol, is_boolean, slots_of, symbol

# By the id of what they replace. They take the recorder first.
STAND_INS: dict[int, Callable[..., Any]] = {}
ARRAY_MAKERS = {id(maker) for maker in (np.array, np.full, np.eye, np.identity, np.diag, np.zeros_like)}


class Float:
    """`float`, which also serves as a dtype and in `isinstance`."""

    dtype = np.dtype(float)

    def __call__(self, value: Any = 0.0) -> Any:
        return value.item() if isinstance(value, Symbol) else float(value)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, float)


class SparseMatrix:
    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape = matrix, matrix.shape

    def dot(self, x: Any) -> Any:
        if not isinstance(x, Symbol):
            return self._matrix @ x
        if x.shape != self.shape[1:]:
            raise TypeError("a sparse matrix is traced only in products with a vector")
        entries = self._matrix.tocsr().tocoo()
        return array_rules.sparse_product(entries.row, entries.col, entries.data, self.shape[0], x)

    __matmul__ = dot

    def __mul__(self, factor: Any) -> Any:
        if isinstance(factor, Symbol) and type(self._matrix).__name__.endswith("_matrix"):
            return self.dot(factor)
        return self.__rmul__(factor)

    def __rmul__(self, factor: Any) -> Any:
        return SparseMatrix(self._matrix * factor) if np.isscalar(factor) else NotImplemented

    def __add__(self, other: "SparseMatrix") -> "SparseMatrix":
        return SparseMatrix(self._matrix + other._matrix)

    def __sub__(self, other: "SparseMatrix") -> "SparseMatrix":
        return self + -other

    def __neg__(self) -> Any:
        return self * -1

    @property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self._matrix.T)


def make_writable(maker: Callable[..., Any], recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    """A new array that can take symbols, although it starts with numbers."""
    array = STAND_INS.get(id(maker), lambda _, *a, **k: maker(*a, **k))(recorder, *args, **kwargs)
    is_plain = isinstance(array, np.ndarray) and array.dtype == float
    return symbol(recorder, slots_of(recorder, array)) if is_plain else array


def _stand_in(original: Any, symbolic: Callable[..., Any]) -> None:
    """Use `symbolic` in place of `original` in the calls that hold a symbol."""
    STAND_INS[id(original)] = lambda recorder, *args, **kwargs: (
        symbolic if rules.recorder_in(args) else original
    )(*args, **kwargs)


def _as_array(copy: bool, value: Any, dtype: Any = None) -> Any:
    is_sequence = isinstance(value, SEQUENCES)
    if dtype is None:
        dtype = bool if all(map(is_boolean, value if is_sequence else [value])) else float
    return rules.lift(value)[0].astype(dtype, copy and not is_sequence)


def _extreme(beats: np.ufunc, *values: Any) -> Any:
    """Python's `max` or `min`, which keeps the earlier value when it meets NaN."""
    return reduce(lambda a, b: np.where(beats(b, a), b, a), values if len(values) > 1 else values[0])


def _filled(value: float, recorder: Recorder, shape: Any, dtype: Any = None) -> Any:
    return array_rules.full(recorder, shape, value, dtype)


def _isinstance(recorder: Recorder, value: Any, kinds: Any) -> bool:
    if isinstance(value, Symbol):
        value = np.zeros(value.shape, value.dtype)[()]
    return isinstance(value, kinds)


def _refuse(reason: str, recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    recorder.refuse(reason)


for _name in (
    *("sqrt", "exp", "expm1", "log1p", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("fabs", "copysign", "fmod", "radians", "degrees", "trunc", "cbrt", "exp2"),
    *("isnan", "isinf", "isfinite"),
):
    _stand_in(getattr(math, _name), getattr(np, _name))
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    _stand_in(getattr(math, "a" + _name), getattr(np, "arc" + _name))
_stand_in(math.log, lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base))
_stand_in(math.hypot, lambda *sides: np.sqrt(sum(side * side for side in sides)))
_stand_in(math.pow, pow)
_stand_in(math.fsum, sum)
_stand_in(math.erf, rules.RULES[math.erf])
_stand_in(min, partial(_extreme, np.less))
_stand_in(max, partial(_extreme, np.greater))
_stand_in(np.array, partial(_as_array, True))
for _convert in (np.asarray, np.asanyarray):
    _stand_in(_convert, partial(_as_array, False))
_stand_in(np.isscalar, lambda x: isinstance(x, Symbol) and x.ndim == 0)
_stand_in(np.full, lambda shape, value: np.broadcast_to(rules.lift(value)[0], shape).copy())
for _function in (np.linalg.solve, np.linalg.inv):  # their nested lists would hide the symbols from NumPy
    _stand_in(_function, rules.RULES[_function])
STAND_INS[id(np.zeros)] = STAND_INS[id(np.empty)] = partial(_filled, 0.0)
STAND_INS[id(np.ones)] = partial(_filled, 1.0)
STAND_INS[id(isinstance)] = _isinstance
STAND_INS[id(print)] = partial(_refuse, "it prints")
STAND_INS[id(open)] = partial(_refuse, "it opens a file")
STAND_INS[id(type)] = partial(_refuse, "it asks for a type")
