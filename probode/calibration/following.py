"""A `Hermite` curve along any smooth mean, for methods whose mean is not one already."""

import numpy as np

from probode.arrays import Floats
from probode.curve import Hermite, Mean
from probode.field.vector_field import spectral_radius
from probode.inputs import InitialValueProblem

_FEWEST_PARTS = 4
_PARTS_PER_TIME_SCALE = 12
_RESOLVED_BELOW = 1.0  # the |h λ| of a part up to which the explicit error estimate is safe


def follow(mean: Mean, nodes: Floats, rate: float, most_parts: int) -> Hermite:
    """Quintic pieces that match `mean` on a finer grid, which resolves changes at the given `rate`."""
    from scipy.interpolate import make_interp_spline

    steps = np.diff(nodes)
    parts = np.ceil(_PARTS_PER_TIME_SCALE * rate * abs(steps)).clip(_FEWEST_PARTS, most_parts).astype(int)
    places = np.append(0, np.cumsum(parts))
    sign = np.sign(steps[0])
    t = sign * np.unique(sign * np.interp(np.arange(places[-1] + 1), places, nodes))
    units, slopes = np.append(t[1] - t[0], np.diff(t)), mean(t, 1)
    spline = make_interp_spline(sign * t, slopes, k=min(5, len(t) - 1), check_finite=False)
    h = units[:, None]
    return Hermite(t, units, np.stack([mean(t, 0), h * slopes, h * abs(h) / 2 * spline(sign * t, 1)], axis=1))


def is_stiff(problem: InitialValueProblem, curve: Hermite) -> bool:
    """Whether some intervals are too long for the explicit rule, judged at a few nodes and the longest."""
    nodes = np.unique([*np.linspace(0, len(curve.t) - 1, 8).astype(int), abs(curve.units).argmax()])
    return any(
        abs(h) * spectral_radius(problem.field, t, y, problem.scale(y)) > _RESOLVED_BELOW
        for t, h, y in zip(curve.t[nodes], curve.units[nodes], curve.states[nodes, 0])
    )
