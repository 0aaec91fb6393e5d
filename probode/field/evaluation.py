"""Values, Jacobians and Taylor coefficients of a vector field, traced or called, in compiled code."""

import math
from typing import NamedTuple

import numpy as np

from probode.arrays import Floats, Indices, Record
from probode.compilation import compiled, entry_point, inlined, span, uint64
from probode.field.callback import call_python
from probode.field.tape import STATE_SLOT, TIME_SLOT, run_taylor, run_values
from probode.linalg import Banded, copy, factorise, fill, weighted_norm

FIELD_STATE = np.dtype(
    [
        ("earliest", float),  # f is never evaluated outside [earliest, latest]
        ("latest", float),
        ("difference", float),  # the relative step of finite differences
        ("callback", np.int64),  # fills the output slots on the called route; 0 if traced
        ("jacobian_callback", np.int64),
        ("work", float),  # operations since the last look for Ctrl-C
        ("nfev", np.int64),
        ("njev", np.int64),
        ("nlu", np.int64),
        ("may_pulse", bool),  # whether the trace has branches, and reads t
    ],
    align=True,
)
_WORK_BETWEEN_SIGNALS = 2e7


class Field(NamedTuple):
    """A function of (t, y). On the called route the slots only carry t, y and the result."""

    code: Indices  # (slots, 4)
    values: Floats  # (degrees, slots)
    outputs: Indices
    state: Record


class Jacobian(NamedTuple):
    """The entries of ∂f/∂y and of the mass matrix, on one pattern.

    Entries are sorted by colour; the columns of one colour share no row, so one
    directional derivative yields them all.
    """

    rows: Indices
    columns: Indices
    colour_ends: Indices
    entries: Floats
    mass: Floats
    has_mass: bool  # or else it is the identity
    work: Floats  # (2, n)


@compiled
def account(state: Record, work: float) -> None:
    """Count work done without the GIL, and let Ctrl-C through now and then."""
    state[0].work += work
    if state[0].work > _WORK_BETWEEN_SIGNALS:
        state[0].work = 0.0
        call_python(0)


@inlined
def _load(field: Field, t: float, y: Floats) -> None:
    field.values[0, TIME_SLOT] = min(max(t, field.state[0].earliest), field.state[0].latest)
    for i in span(0, len(y)):
        field.values[0, uint64(STATE_SLOT) + i] = y[i]


@inlined
def evaluate(field: Field, t: float, y: Floats, out: Floats, slopes: bool) -> None:
    """out = f(t, y). With `slopes`, `differentiate` may follow at this point."""
    _load(field, t, y)
    field.state[0].nfev += 1
    if field.state[0].callback:
        call_python(field.state[0].callback)
    else:
        run_values(field.code, field.values[0], slopes)
        account(field.state, 20.0 + len(field.code))
    for i in range(len(field.outputs)):
        out[i] = field.values[0, field.outputs[i]]


@compiled
def differentiate(field: Field, t: float, y: Floats, f: Floats, v: Floats, out: Floats) -> None:
    """out = ∂f/∂y v, after `evaluate` with slopes gave f. On the called route v must be small."""
    if field.state[0].callback:
        for i in range(len(y)):
            out[i] = y[i] + v[i]
        evaluate(field, t, out, out, False)
        for i in range(len(f)):
            out[i] -= f[i]
        return
    for i in span(0, len(y)):
        field.values[1, uint64(STATE_SLOT) + i] = v[i]
    run_taylor(field.code, field.values, 1)
    account(field.state, 20.0 + len(field.code))
    for i in range(len(f)):
        out[i] = field.values[1, field.outputs[i]]


@compiled
def evaluate_jacobian(
    field: Field, jacobian: Jacobian, t: float, y: Floats, f: Floats, scale: Floats
) -> None:
    """Fill `jacobian.entries`, after `evaluate` with slopes gave f. `scale` is the tolerance on y."""
    state = field.state[0]
    state.njev += 1
    if state.jacobian_callback:
        _load(field, t, y)
        call_python(state.jacobian_callback)
        return
    seed, change = jacobian.work[0], jacobian.work[1]
    first = 0
    # Near zero a step must beat the rounding noise of f, yet a larger one would misjudge trace species.
    least = max(state.difference, 1e4 * state.difference**2 * weighted_norm(y, scale))
    for end in jacobian.colour_ends:
        fill(seed, 0.0)
        for k in span(first, end):
            j = jacobian.columns[k]
            step = math.copysign(max(state.difference * abs(y[j]), least * scale[j]), y[j])
            seed[j] = (y[j] + step) - y[j] if state.callback else 1.0
        differentiate(field, t, y, f, seed, change)
        for k in span(first, end):
            entry = change[jacobian.rows[k]] / seed[jacobian.columns[k]]
            jacobian.entries[k] = entry if abs(entry) < np.inf else 0.0  # a cusp has no linearization
        first = end


@compiled
def apply_pattern(jacobian: Jacobian, entries: Floats, x: Floats, out: Floats) -> None:
    """out = A x, where `entries` are `jacobian.entries` or `jacobian.mass`."""
    fill(out, 0.0)
    for k in range(len(entries)):
        out[jacobian.rows[k]] += entries[k] * x[jacobian.columns[k]]


@compiled
def apply_mass(jacobian: Jacobian, x: Floats, out: Floats) -> None:
    if jacobian.has_mass:
        apply_pattern(jacobian, jacobian.mass, x, out)
    else:
        copy(out, x)


@compiled
def factorise_shifted(state: Record, jacobian: Jacobian, shift: complex, matrix: Banded) -> None:
    """Factorise M - shift ∂f/∂y into `matrix`; both are real, or both complex."""
    for k in range(len(matrix.entries)):
        matrix.entries[k] = 0
    for k in range(len(jacobian.entries)):
        place = matrix.place[jacobian.rows[k]] * uint64(matrix.stride) + matrix.place[jacobian.columns[k]]
        matrix.entries[place] = jacobian.mass[k] - shift * jacobian.entries[k]
    factorise(matrix)
    state[0].nlu += 1
    account(state, 0.2 * len(matrix.entries) * matrix.lower)


@compiled
def expand(field: Field, t: float, unit: float, series: Floats) -> None:
    """Taylor coefficients of the solution in (s - t) / unit, from `series[0]` = y. Traced only."""
    values, n = field.values, series.shape[1]
    evaluate(field, t, series[0], series[1], True)
    for k in range(1, len(series)):
        for i in range(n):
            series[k, i] = values[k - 1, field.outputs[i]] * unit / k
        if k + 1 < len(series):
            for i in range(n):
                values[k, STATE_SLOT + i] = series[k, i]
            values[k, TIME_SLOT] = unit if k == 1 else 0.0
            run_taylor(field.code, values, k)
    values[1, TIME_SLOT] = 0.0


@entry_point
def evaluate_points(field: Field, times: Floats, states: Floats, out: Floats) -> None:
    for k in range(len(times)):
        evaluate(field, times[k], states[k], out[k], False)
