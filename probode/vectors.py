"""The few loops in which a solve spends its time, over stretches of C-contiguous arrays.

These bodies define them. With AVX-512 the CPU runs their namesakes in `probode.lanes`.
"""

import math
from collections.abc import Callable
from typing import Any

from probode.arrays import Floats
from probode.compilation import compiled, span, uint64, vectorised
from probode.lanes import ADD, MULTIPLY, SQRT, SUBTRACT, has_lanes, spell_out

# (array, start, stride): entry k of a vector, or row k of a matrix, begins at array.flat[start + k * stride].
Strided = tuple[Floats, int, int]


def _loop(otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return spell_out if has_lanes() else otherwise


@_loop(vectorised)
def dot(x: Floats, i: int, y: Floats, j: int, n: int) -> float:
    """The sum of x.flat[i : i + n] * y.flat[j : j + n]."""
    total = 0.0
    for c in span(0, n):
        total += x.flat[uint64(i) + c] * y.flat[uint64(j) + c]
    return total


@_loop(vectorised)
def mix(x: Floats, i: int, keep: float, y: Floats, j: int, add: float, n: int) -> None:
    """x.flat[i : i + n] = keep * itself + add * y.flat[j : j + n]."""
    for c in span(0, n):
        x.flat[uint64(i) + c] = keep * x.flat[uint64(i) + c] + add * y.flat[uint64(j) + c]


@_loop(vectorised)
def product(
    out: Strided, left: Strided, right: Strided, shape: tuple[int, int, int], add: bool, reach: int, rise: int
) -> None:
    """out = left @ right, or with `add`, out += left @ right. `shape` is (rows, terms, columns).

    Row k of `right` counts as zero beyond its first reach + k * rise entries, as that of a triangle does.
    """
    rows, terms, columns = shape
    for row in range(rows):
        at = out[1] + row * out[2]
        for c in span(at, at if add else at + columns):
            out[0].flat[c] = 0.0
        for k in range(terms):
            weight = left[0].flat[left[1] + row * left[2] + k]
            mix(out[0], at, 1.0, right[0], right[1] + k * right[2], weight, min(columns, reach + k * rise))


@_loop(vectorised)
def reflect(x: Strided, rows: int, v: Floats, j: int, n: int, tau: float, scale: float) -> None:
    """Apply I - τ u uᵀ to the first 1 + n entries of each row, with u = (1, scale * v.flat[j : j + n])."""
    for row in range(rows):
        at = x[1] + row * x[2]
        projection = tau * (x[0].flat[at] + scale * dot(x[0], at + 1, v, j, n))
        x[0].flat[at] -= projection
        mix(x[0], at + 1, 1.0, v, j, -projection * scale, n)


@_loop(compiled)
def elementwise(operation: int, x: Floats, i: int, a: Strided, b: Strided, n: int) -> None:
    """x.flat[i : i + n] = `arithmetic` on a and b, whose strides are 0 or 1. No result is read again."""
    for c in range(n):
        left, right = a[0].flat[uint64(a[1] + c * a[2])], b[0].flat[uint64(b[1] + c * b[2])]
        x.flat[uint64(i + c)] = arithmetic(operation, left, right)


@compiled
def arithmetic(operation: int, a: float, b: float) -> float:
    if operation == MULTIPLY:
        return a * b
    if operation == SQRT:
        return math.sqrt(a)
    return a + b if operation == ADD else a - b if operation == SUBTRACT else a / b
