"""Tolerances, held as an array of shape (2, d)."""

from probode.arrays import TINY, Floats
from probode.compilation import inlined

RTOL, ATOL = range(2)


@inlined
def error_scale(tolerance: Floats, before: Floats, after: Floats, scale: Floats) -> None:
    """The error allowed in each component, on a step from `before` to `after`."""
    for i in range(len(scale)):
        scale[i] = tolerance[ATOL, i] + tolerance[RTOL, i] * max(abs(before[i]), abs(after[i])) + TINY
