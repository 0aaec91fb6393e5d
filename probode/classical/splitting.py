"""Prepare Newton's iteration: split a tableau into small linear systems, and make room for them."""

import math
from itertools import pairwise

import numpy as np

from probode.arrays import Floats, Indices, record
from probode.classical.extension import Extension, dense_weights
from probode.classical.newton import NEWTON_STATE, Newton, Splitting, Systems
from probode.field.sparsity import Pattern
from probode.inputs import InitialValueProblem

_FORECAST_TERMS = 6  # polynomials of higher degree extrapolate worse


def block_ends(A: Floats) -> Indices:
    """For each stage, where the shortest run of stages ends that holds it and needs no later one."""
    ends = np.array([k for k in range(1, len(A) + 1) if not A[:k, k:].any()])
    return ends[np.searchsorted(ends, np.arange(len(A)), side="right")]


def split(extension: Extension) -> Splitting:
    from scipy.linalg import schur

    A = extension.A
    triangle, into, out_of, standstill = np.zeros((4, *A.shape))
    systems = np.zeros(len(A), int)
    real: dict[float, int] = {}
    pairs: dict[complex, int] = {}
    for first, last in pairwise(np.unique(block_ends(A))):
        block = np.s_[first:last, first:last]
        if not A[block].any():
            continue
        T, V = schur(A[block])
        # Scaled to [[a, -b], [b, a]], a 2 by 2 block multiplies by the complex number a + ib.
        scale, seconds = np.ones(len(T)), np.flatnonzero(np.diag(T, -1)) + 1
        scale[seconds] = np.sqrt(-T[seconds, seconds - 1] / T[seconds - 1, seconds])
        T = triangle[block] = T * scale / scale[:, None]
        into[block], out_of[block] = V.T / scale[:, None], V * scale
        standstill[first:last, :first] = -np.linalg.pinv(A[block]) @ A[first:last, :first]
        for k in range(len(T)):
            if k + 1 in seconds:
                systems[first + k] = pairs.setdefault(complex(T[k, k], T[k + 1, k]), len(pairs))
            elif k not in seconds:
                systems[first + k] = real.setdefault(T[k, k], len(real))
    series = extension.dense[: _FORECAST_TERMS + 1]
    forecast = [dense_weights(series, 1.0, k + 1) / math.factorial(k) for k in range(len(series) - 1)]
    shifts = np.array(list(real), float), np.array(list(pairs), complex)
    return Splitting(triangle, into, out_of, systems, *shifts, standstill, np.array(forecast))


def _systems(pattern: Pattern, dtype: type, count: int) -> Systems:
    shape = pattern.matrix(dtype)
    return Systems(shape, *(np.empty((count, len(a)), a.dtype) for a in (shape.entries, shape.pivots)))


def prepare_newton(
    problem: InitialValueProblem, splitting: Splitting, own_stages: int, widest: int, t: float, y: Floats
) -> Newton:
    pattern, jacobian = problem.linearizer.prepare(t, y)
    points, residuals, updates = np.zeros((3, widest, len(y)))
    state = record(
        NEWTON_STATE,
        accuracy=min(0.01, 0.3 * math.sqrt(problem.accuracy)),  # the true error is well below its estimate
        linearized=-1,
        own_stages=own_stages,
        slow=True,
    )
    real = _systems(pattern, float, len(splitting.real_shifts))
    pairs = _systems(pattern, complex, len(splitting.pair_shifts))
    pair, work = np.zeros(len(y), complex), np.zeros((5, len(y)))
    return Newton(state, splitting, jacobian, real, pairs, pair, points, residuals, updates, work)
