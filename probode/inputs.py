"""Check what the user passes, and gather it into one problem."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probode.arrays import EPSILON, TINY, Floats, as_finite, as_numbers
from probode.field.jacobians import Linearizer
from probode.field.vector_field import VectorField
from probode.layout import Layout
from probode.tolerance import ATOL, RTOL

LEAST_RTOL = 100 * EPSILON


@dataclass
class InitialValueProblem:
    """M y' = f(t, y) as a real first-order system, and how finely to solve it."""

    field: VectorField
    linearizer: Linearizer
    layout: Layout
    args: tuple[Any, ...]
    t0: float
    t_end: float
    y0: Floats
    tolerance: Floats  # (2, d): RTOL, ATOL
    first_step: float | None
    max_step: float
    step: float | Floats | None
    step_budget: int | None
    stops: list[tuple[float, Any]]  # (time, reset or None), in the order in which they are met
    mass: Any
    invariants: VectorField | None
    rng: Any

    @property
    def ode_order(self) -> int:
        return self.layout.ode_order

    @property
    def direction(self) -> float:
        return 1.0 if self.t_end >= self.t0 else -1.0

    @property
    def fixed(self) -> bool:
        return self.step is not None

    @property
    def accuracy(self) -> float:
        """Roughly the relative accuracy that the tolerances ask for."""
        rtols = self.tolerance[RTOL]
        rtol = min(rtols.item(rtols.argmin()), 1.0) if len(rtols) else 1.0  # `min` takes five times as long
        if rtol > 10 * LEAST_RTOL:
            return rtol
        return max(rtol, self.tolerance[ATOL].min(initial=1.0) / (abs(self.y0).max() or 1.0))

    def scale(self, y: Floats) -> Floats:
        """The tolerance on each component at y."""
        return self.tolerance[ATOL] + self.tolerance[RTOL] * abs(y) + TINY


def check_fun(fun: Any) -> None:
    if not callable(fun):
        raise TypeError(f"`fun` must be a function fun(t, y), not {fun!r}")


def check_span(t_span: Any) -> tuple[float, float]:
    span = as_numbers(t_span, "t_span")
    if span.shape != (2,) or span.dtype.kind == "c":
        raise ValueError(f"`t_span` must be two times, (t0, t_end), but has shape {span.shape}")
    t0, t_end = span.tolist()
    if not math.isfinite(t0) or math.isnan(t_end):
        raise ValueError(f"`t_span` must start at a finite time and hold no NaN, but is {(t0, t_end)}")
    return t0, t_end


def check_state(y0: Any, name: str = "y0") -> Any:
    y = as_numbers(y0, name)
    if y.ndim != 1:
        raise ValueError(
            f"`{name}` must be 1-dimensional, but has shape {y.shape}; write a scalar as [{name}]"
        )
    if np.count_nonzero(np.isfinite(y)) < len(y):  # a reduction would take five times as long
        raise ValueError(f"All components of the initial state `{name}` must be finite.")
    return y


def check_args(args: Any) -> tuple[Any, ...]:
    try:
        return () if args is None else tuple(args)
    except TypeError:
        raise TypeError(
            f"Supplied 'args' cannot be unpacked. Please supply `args` as a tuple (e.g. `args=({args},)`)"
        ) from None


def check_tolerances(rtol: Any, atol: Any, size: int, layout: Layout) -> Floats:
    tolerance = np.empty((2, size))
    for row, name, value in ((RTOL, "rtol", rtol), (ATOL, "atol", atol)):
        least = value
        if type(value) is not float or not math.isfinite(value):
            value = as_finite(value, name)
            count = size // (1 + layout.is_complex)
            if value.shape not in ((), (count,), (count // layout.ode_order,)):
                raise ValueError(f"`{name}` must be a number or have shape ({count},), not {value.shape}")
            least, value = value.min(initial=1.0), np.resize(value, count).repeat(1 + layout.is_complex)
        if least < 0:
            raise ValueError(f"`{name}` must not be negative, but is {least:g}")
        tolerance[row] = value
        if row == RTOL and least < LEAST_RTOL:
            if not np.any(rtol) and not np.any(atol):
                raise ValueError("`rtol` and `atol` cannot both be zero")
            warnings.warn(
                f"At least one element of `rtol` is too small. Using {LEAST_RTOL:.2g}.", stacklevel=5
            )
            tolerance[row] = np.maximum(value, LEAST_RTOL)
    return tolerance


def check_positive(value: Any, name: str) -> float:
    number = value if type(value) is float else as_numbers(value, name).tolist()
    if type(number) is not float or not number > 0:
        raise ValueError(f"`{name}` must be positive, not {value!r}")
    return number


def check_count(value: Any, name: str, least: int = 1) -> int:
    number = np.asarray(value).tolist()
    if not (isinstance(number, int | float) and number >= least and number % 1 == 0):
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}")
    return int(number)


def check_times(values: Any, name: str, t0: float, t_end: float) -> Floats:
    """Times within the span, strictly ordered in its direction."""
    times = as_numbers(values, name)
    if times.ndim != 1 or times.dtype.kind == "c":
        raise ValueError(f"`{name}` must be 1-dimensional and real, but has shape {times.shape}")
    rising = times if t_end >= t0 else times[::-1]
    ordered = np.count_nonzero(rising[1:] > rising[:-1]) == len(times) - 1
    if len(times) and not (ordered and min(t0, t_end) <= rising[0] and rising[-1] <= max(t0, t_end)):
        if not ((min(t0, t_end) <= times) & (times <= max(t0, t_end))).all():
            raise ValueError(f"Values in `{name}` are not within `t_span`.")
        raise ValueError(f"Values in `{name}` are not properly sorted.")
    return times


def check_step(step: Any, t0: float, t_end: float) -> float | Floats | None:
    """A spacing, or the times at which steps end."""
    if step is None:
        return None
    if np.ndim(step):
        return np.append(check_times(step, "step", t0, t_end), t_end)
    size = check_positive(step, "step")
    if not math.isfinite(size) or size <= 8 * EPSILON * abs(t0):
        raise ValueError(f"`step` must be finite, and large enough to change t0 = {t0:g}, not {size:g}")
    return size


def check_stops(tstops: Any, t0: float, t_end: float) -> list[tuple[float, Any]]:
    """Those within the span, from t0 on and before t_end."""
    if tstops is None:
        return []
    resets = list(tstops.values()) if isinstance(tstops, Mapping) else []
    if not all(reset is None or callable(reset) for reset in resets):
        raise TypeError(
            "the values of `tstops` must be functions reset(t, y, *args) that return the new state"
        )
    times = np.ravel(
        as_finite(list(tstops) if isinstance(tstops, Mapping | set) else tstops, "tstops")
    ).tolist()
    stops = dict(zip(times, resets or [None] * len(times)))
    inside = (t for t in stops if min(t0, t_end) <= t <= max(t0, t_end) and t != t_end)
    return [(t, stops[t]) for t in sorted(inside, reverse=t_end < t0)]


def check_matrix(value: Any, name: str, size: int, layout: Layout, structure_only: bool = False) -> Any:
    """A square matrix, dense or sparse, that acts on the solver's real vector."""
    count, is_sparse = size // (1 + layout.is_complex), hasattr(value, "tocsr")
    matrix = value.tocsr() if is_sparse else as_numbers(value, name)
    matrix = matrix.reshape(1, 1) if count == 1 and matrix.size == 1 else matrix
    if matrix.shape != (count, count):
        raise ValueError(f"`{name}` must have shape {(count, count)}, not {matrix.shape}")
    if not layout.is_complex:
        if matrix.dtype.kind == "c":
            raise TypeError(f"`{name}` is complex; for a complex problem pass a complex `y0`")
        return matrix.astype(float, copy=False)
    from scipy.sparse import coo_array, kron

    matrix = coo_array(matrix * (1 + 1j) if structure_only else matrix)
    return (kron(matrix.real, np.eye(2)) + kron(matrix.imag, [[0, -1], [1, 0]])).tocsr()


def check_jac(
    jac: Any, args: tuple[Any, ...], t0: float, y0: Floats, layout: Layout
) -> Callable[[float, Floats], Any] | None:
    if jac is None:
        return None
    if not callable(jac):
        constant = check_matrix(jac, "jac", len(y0), layout)
        return lambda t, y: constant

    def checked(t: float, y: Floats) -> Any:
        return check_matrix(layout.call(jac, args, t, y), "jac", len(y), layout)

    checked(t0, y0.copy())
    return checked


def check_invariants(
    invariants: Any, args: tuple[Any, ...], t0: float, y0: Floats, layout: Layout, reason: str | None
) -> VectorField:
    """`reason` is one not to trace them."""
    if not callable(invariants):
        raise TypeError("`invariants` must be one function of (t, y) that returns the conserved quantities")
    size = np.size(layout.call(invariants, args, t0, y0.copy()))
    if size > len(y0):
        raise ValueError(f"`invariants` returns {size} quantities, more than there are components")
    return VectorField(layout.call, invariants, args, t0, y0, size=size, reason=reason, name="invariants")


def check_mass(
    mass: Any, field: VectorField, t0: float, y0: Floats, tolerance: Floats, layout: Layout
) -> Any:
    """The mass matrix, once y0 is known to meet the equations that it makes algebraic."""
    if callable(mass):
        raise TypeError("`mass` must be a constant matrix; fold one that varies into `fun`")
    mass = check_matrix(mass, "mass", len(y0), layout)
    if not np.isfinite(abs(mass).sum()):
        raise ValueError("`mass` must be finite")
    probes = np.sign(np.sin(np.outer([1, 2, 3], np.arange(1, len(y0) + 1) ** 2)))
    scale = tolerance[ATOL] + tolerance[RTOL] * abs(y0)
    slopes = field.at(np.full(4, t0), y0 + np.vstack([0 * y0, probes]) * scale)
    if len(y0) <= 200:
        vectors, singular, _ = np.linalg.svd(mass.toarray() if hasattr(mass, "toarray") else mass)
        defects = slopes @ vectors[:, singular <= len(y0) * EPSILON * singular[0]]
    else:
        defects = slopes[:, np.ravel(abs(mass).sum(axis=1)) == 0]
    if (abs(defects[0]) > abs(defects[1:] - defects[0]).max(axis=0)).any():
        raise ValueError(
            f"`y0` does not satisfy the algebraic equations that the singular `mass` implies: "
            f"the largest residual is {abs(defects[0]).max():.3g}"
        )
    return mass
