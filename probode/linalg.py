"""Small dense and banded linear algebra for the compiled loops.

At a filter's sizes a call into BLAS costs more than the arithmetic.
"""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from probode.arrays import Floats, Indices
from probode.compilation import compiled, inlined, span, uint64, vectorised
from probode.vectors import dot, mix, product, reflect

_NEAR = 8  # entries of a row whose partners have only just been stored, too late for a vector to load


@compiled
def copy(out: Floats, source: Floats) -> None:
    for i in range(min(len(out), len(source))):
        out[i] = source[i]


@compiled
def fill(out: Floats, value: float) -> None:
    for i in range(len(out)):
        out[i] = value


@compiled
def clear(array: Floats) -> None:
    """Set an array of any shape to zero."""
    for entry in range(array.size):
        array.flat[entry] = 0.0


@vectorised
def weighted_norm(x: Floats, scale: Floats) -> float:
    """The root mean square of x / scale."""
    total = 0.0
    for i in range(len(scale)):
        total += (x[i] / scale[i]) ** 2
    return math.sqrt(total / len(scale))


@inlined
def multiply(out: Floats, i: int, matrix: Floats, x: Floats, j: int, columns: int) -> None:
    """out.flat[i:] = matrix @ x.flat[j:], both read as rows of `columns` entries."""
    rows, terms = matrix.shape
    product((out, i, columns), (matrix, 0, terms), (x, j, columns), (rows, terms, columns), False, columns, 0)


@vectorised
def triangularise(array: Floats, head: int, lead: int) -> None:
    """Factor array = [L 0] Θᵀ in place, with L lower triangular and Θ orthogonal.

    Row j must vanish from column max(head, lead + j) on. Θ is a product of Householder
    reflections I - τ v vᵀ: row j keeps its v right of the diagonal, and τ in the last column.
    """
    rows, width = array.shape
    for j in range(rows):
        v, n = j * width + j + 1, max(head, lead + j) - j - 1
        pivot, squares, unit = array[j, j], dot(array, v, array, v, n), 1.0
        if not 1e-280 < squares < 1e280:  # rescale, so that squares neither overflow nor vanish
            size = abs(pivot) + 1e-300
            for k in range(n):
                size += abs(array.flat[v + k])
            unit = 1 / size
            mix(array, v, unit, array, v, 0.0, n)
            pivot, squares = pivot * unit, dot(array, v, array, v, n)
        array[j, width - 1] = 0.0
        if squares > 1e-280:
            diagonal = -math.copysign(math.sqrt(pivot * pivot + squares), pivot)
            tau, normaliser = (diagonal - pivot) / diagonal, 1 / (pivot - diagonal)
            reflect((array, v - 1 + width, width), rows - j - 1, array, v, n, tau, normaliser)
            mix(array, v, normaliser, array, v, 0.0, n)
            array[j, j], array[j, width - 1] = diagonal / unit, tau


@compiled
def rotate(array: Floats, head: int, lead: int, vectors: Floats) -> None:
    """Replace each row x of `vectors` by Θ x, for the Θ that `triangularise` left in `array`."""
    rows, width = array.shape
    for j in range(rows - 1, -1, -1):
        v, n = j * width + j + 1, max(head, lead + j) - j - 1
        reflect((vectors, j, vectors.shape[1]), len(vectors), array, v, n, array[j, width - 1], 1.0)


class Banded(NamedTuple):
    """A square matrix, real or complex, that is banded once its indices are reordered.

    Entry (i, j) lies at `place[i] * stride + place[j]`. A dense matrix is the widest band.
    """

    entries: NDArray[Any]
    work: NDArray[Any]  # (n,)
    place: Indices  # (n,)
    pivots: Indices  # (n,)
    lower: int
    upper: int  # with room for what pivoting fills in
    stride: int


@vectorised
def factorise(matrix: Banded) -> None:
    """LU with partial pivoting, in place. The diagonal keeps the reciprocals of the pivots."""
    a, n, stride = matrix.entries, len(matrix.place), uint64(matrix.stride)
    reach = 0
    for column in range(n):
        j, below = uint64(column), span(column + 1, min(n, column + matrix.lower + 1))
        best, largest = j, -1.0
        for i in span(column, min(n, column + matrix.lower + 1)):
            size = abs(a[i * stride + j].real) + abs(a[i * stride + j].imag)
            if size > largest:
                best, largest = i, size
        matrix.pivots[j] = best
        reach = min(n, max(reach, int(best) + matrix.upper - matrix.lower + 1))
        if best != j:
            for k in span(column, reach):
                a[j * stride + k], a[best * stride + k] = a[best * stride + k], a[j * stride + k]
        pivot = a[j * stride + j] * (1 / largest)  # complex division would raise at zero
        inverse = pivot.conjugate() * (1 / (largest * (pivot.real**2 + pivot.imag**2)))
        a[j * stride + j] = inverse
        for i in below:
            factor = a[i * stride + j] * inverse
            a[i * stride + j] = factor
            if factor != 0:
                for k in span(column + 1, reach):
                    a[i * stride + k] -= factor * a[j * stride + k]


@compiled
def solve(matrix: Banded, x: NDArray[Any]) -> None:
    """x = matrix⁻¹ x, after `factorise`."""
    a, work, n, stride = matrix.entries, matrix.work, len(matrix.place), uint64(matrix.stride)
    for j in span(0, n):
        work[matrix.place[j]] = x[j]
    for column in range(n):
        j, other = uint64(column), matrix.pivots[column]
        value = work[other]
        work[other] = work[j]
        work[j] = value
        for i in span(column + 1, min(n, column + matrix.lower + 1)):
            work[i] -= a[i * stride + j] * value
    for row in range(n - 1, -1, -1):
        i, end = uint64(row), min(n, row + matrix.upper + 1)
        value, near = work[i], min(end, row + 1 + _NEAR)
        if near < end:
            value -= _sum_of_products(a[i * stride :], work, near, end)
        for k in range(near - 1, row, -1):  # the newest last, so that rows wait least for each other
            value -= a[i * stride + uint64(k)] * work[uint64(k)]
        work[i] = value * a[i * stride + i]
    for j in span(0, n):
        x[j] = work[matrix.place[j]]


@vectorised
def _sum_of_products(a: NDArray[Any], b: NDArray[Any], first: int, end: int) -> Any:
    total = a[first] * b[first]
    for k in span(first + 1, end):
        total += a[k] * b[k]
    return total
