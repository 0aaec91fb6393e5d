"""Reference solutions, each computed once for all tests."""

from functools import cache

import numpy as np


@cache
def reference(problem, points=101):
    return problem.reference(problem.grid(points))


def relative_error(sol, problem):
    truth = reference(problem)
    return np.sqrt(np.mean(((sol.y - truth) / abs(truth).max(axis=1, keepdims=True)) ** 2))


def decay(t, y, rate):
    """Stored fits name this function."""
    return -rate * y
