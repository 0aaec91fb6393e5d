"""The compiled linear algebra against NumPy."""

import numba
import numpy as np
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from probode import linalg, vectors
from probode.field.sparsity import banded_pattern, nonzero_entries

seeds = st.integers(0, 1000).map(np.random.default_rng)
dot = numba.njit(lambda x, y, n: vectors.dot(x, 3, y, 1, n))
mix = numba.njit(lambda x, y, n: vectors.mix(x, 3, 0.5, y, 1, 2.0, n))
product = numba.njit(
    lambda out, w, x, shape, add, rise: vectors.product(
        (out, 2, 30), (w, 1, 7), (x, 3, 30), shape, add, 2, rise
    )
)
reflect = numba.njit(lambda x, rows, v, n: vectors.reflect((x, 1, 30), rows, v, 2, n, 0.3, 0.7))
elementwise = numba.njit(
    lambda kind, x, y, i, j, n: vectors.elementwise(kind, x, 1, (y, 2, i), (y, 40, j), n)
)
factor = numba.njit(lambda array, x: (linalg.triangularise(array, 5, 4), linalg.rotate(array, 5, 4, x)))
solve = numba.njit(lambda matrix, x: (linalg.factorise(matrix), linalg.solve(matrix, x)))


@given(seeds, st.integers(0, 27), st.integers(0, 9), st.integers(0, 5), st.booleans(), st.booleans())
def test_vector_loops_equal_their_python_bodies(rng, n, rise, rows, this, that):
    x, y = rng.standard_normal((2, 5, 30))
    assert_allclose(dot(x, y, n), x.flat[3 : 3 + n] @ y.flat[1 : 1 + n], atol=1e-13)
    for loop, arguments in [
        (mix, (y, n)),
        (product, (x, y, (rows, 4, n), this, rise)),
        (reflect, (rows, y, n)),
    ]:
        fast, plain = x.copy(), x.copy()
        loop(fast, *arguments), loop.py_func(plain, *arguments)
        assert_allclose(fast, plain, atol=1e-13)
    a, b = y.flat[2 + this * np.arange(n)], y.flat[40 + that * np.arange(n)]
    for kind, result in enumerate([a + b, a - b, a * b, a / b], 1):
        for loop in (elementwise, elementwise.py_func):
            expected, out = x.flatten(), x.flatten()
            expected[1 : 1 + n] = result
            loop(kind, out, y, int(this), int(that), n)
            assert_array_equal(out, expected)


@given(seeds, st.sampled_from([1, 1e-200, 1e250]), st.booleans())
def test_triangularise_and_rotate(rng, size, singular):
    original = rng.standard_normal((6, 9)) * (np.arange(9) < np.maximum(5, 4 + np.arange(6))[:, None])
    original[2] *= not singular
    array, transposed = np.column_stack([size * original, np.zeros(6)]), np.eye(9)
    factor(array, transposed)
    assert_allclose(transposed @ transposed.T, np.eye(9), atol=1e-13)
    assert_allclose(np.tril(array[:, :9]) / size @ transposed, original, atol=1e-13)


@given(seeds, st.integers(1, 40), st.sampled_from([float, complex]))
def test_banded_lu_with_pivoting_and_reordering(rng, n, dtype):
    order, band = rng.permutation(n), np.tril(np.triu(rng.standard_normal((n, n)), -2), 3)
    dense = (band * (np.exp(1j * rng.standard_normal((n, n))) if dtype is complex else 1))[order][:, order]
    pattern = banded_pattern(n, nonzero_entries(scipy.sparse.csr_array(dense)))
    matrix, x = pattern.matrix(dtype), np.ones(n, dtype)
    matrix.entries[pattern.place[pattern.rows] * pattern.stride + pattern.place[pattern.columns]] = (
        pattern.entries_of(dense)
    )
    solve(matrix, x)
    assert pattern.lower <= 6
    assert_allclose(dense @ x, 1, atol=1e-12 * abs(x).max())
