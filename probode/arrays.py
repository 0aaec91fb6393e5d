"""Array types, and the conversion of what users pass to them."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[Any]
Record = Any  # a structured array of one element: named scalars that compiled code can change

EPSILON = float(np.finfo(float).eps)
TINY = 1e-300


def as_numbers(value: Any, name: str) -> NDArray[Any]:
    """A float64 or complex128 copy of `value`, or an error that names it."""
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcO" or value is None:
            raise TypeError(f"got {value!r}")
        return array.astype(complex if array.dtype.kind == "c" else float, order="C")
    except (TypeError, ValueError) as cause:
        raise type(cause)(f"`{name}` must be a number or a regular array of numbers: {cause}") from None


def as_finite(value: Any, name: str) -> Floats:
    """A float64 copy of `value`, which must be real and finite."""
    array = as_numbers(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` must be real, not complex")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, but holds NaN or infinity")
    return array


def record(dtype: np.dtype, **fields: Any) -> Record:
    """A `Record` with the given fields, and zero in the others."""
    return np.frombuffer(_structure(dtype)(**fields), dtype)


def fields_of(record: Record) -> Any:
    """Its fields as attributes, as compiled code has them. NumPy's own access takes six times as long."""
    return record.base


@cache
def _structure(dtype: Any) -> Any:
    fields = [(name, np.ctypeslib.as_ctypes_type(dtype[name])) for name in dtype.names]
    return type("Fields", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
