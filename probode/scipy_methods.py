"""Hand a call to one of SciPy's own methods, and return its result as a `Solution`."""

from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np

from probode.arrays import Floats
from probode.curve import intervals
from probode.layout import Layout
from probode.posterior import Piece, Posterior
from probode.solution import Solution

SCIPY_NAMES = ("RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA")
LSODA_OPTIONS = ("min_step", "lband", "uband")
_PASSED = ("t_span", "y0", "method", "t_eval", "vectorized", "args", "rtol", "atol", "max_step")
_PASSED_IF_GIVEN = ("first_step", "jac", "jac_sparsity", *LSODA_OPTIONS)
_NOT_SCIPYS = ("step", "tstops", "mass", "invariants", "step_budget", "global_error", "progress")
_NOT_REPORTED: Any = None


def is_scipys(method: Any) -> bool:
    """Whether `method` is one of SciPy's names, or a class such as `scipy.integrate.RK45`."""
    return (
        method in SCIPY_NAMES
        if isinstance(method, str)
        else isinstance(method, type) and hasattr(method, "step")
    )


def _first_order(event: Any) -> Any:
    """An event of (t, y, dy) as one of the whole state, with its attributes."""
    return wraps(event)(lambda t, state, *args: event(t, *np.split(state, 2), *args))


@dataclass
class _Interpolant:
    """SciPy's dense output as the mean of a piece."""

    sol: Any
    y0: Any
    layout: Layout

    def __call__(self, times: Floats, derivative: int) -> Floats:
        t = self.sol.ts
        if len(times) == 0 or t[0] == t[-1]:
            return self.layout.to_solver(np.tile(self.y0, (len(times), 1))) * (np.nan if derivative else 1)
        if not derivative:
            return self.layout.to_solver(np.ascontiguousarray(self.sol(times).T))
        # SciPy offers no derivative, so its polynomial is differenced towards the middle of the step.
        n = intervals(t, times)
        shift = np.copysign(1e-3 * (t[n + 1] - t[n]), (t[n] + t[n + 1]) / 2 - times)
        one, two, three, four = (self(times + k * shift, 0) for k in range(1, 5))
        return (57 * (two - one) - 42 * (three - one) + 11 * (four - one)) / (6 * shift[:, None])


def solve_with_scipy(layout: Layout, given: dict[str, Any]) -> Solution:
    """`given` holds the arguments of `solve_ivp` by name."""
    from scipy.integrate import solve_ivp

    name = f"SciPy's {getattr(given['method'], '__name__', given['method'])}"
    arguments = _arguments(name, layout, given)
    return _present(name, layout, arguments, solve_ivp(**arguments))


def _arguments(name: str, layout: Layout, given: dict[str, Any]) -> dict[str, Any]:
    fun, events = given["fun"], [given["events"]] if callable(given["events"]) else given["events"]
    refused = [key for key in _NOT_SCIPYS if given[key] is not None and given[key] is not False]
    if refused := refused + ["reset" for event in events or () if hasattr(event, "reset")]:
        raise ValueError(
            f"{name} does not support `{refused[0]}`; use method='DormandPrince', 'RadauIIA' or 'auto'"
        )
    if layout.ode_order == 2:
        fun = lambda t, state, *args: Layout(2).call_field(given["fun"], args, t, state)
        events = events and list(map(_first_order, events))
    arguments = {key: given[key] for key in _PASSED}
    arguments |= {key: given[key] for key in _PASSED_IF_GIVEN if given[key] is not None}
    dense = given["dense_output"] or given["t_eval"] is None
    return arguments | {"fun": fun, "events": events, "dense_output": dense}


def _present(name: str, layout: Layout, arguments: dict[str, Any], result: Any) -> Solution:
    y0, dense = arguments["y0"], arguments["dense_output"]
    t0, t_end = map(float, arguments["t_span"])
    solution = Solution(
        np.asarray(result.t, float),
        np.reshape(result.y, (len(y0), len(result.t))),
        None,
        result.status,
        result.message,
        [(t0, name)],
        "called",
        "SciPy runs this method",
        result.nfev,
        result.njev,
        result.nlu,
        result.sol.n_segments if dense else _NOT_REPORTED,
        _NOT_REPORTED,
        result.t_events,
        result.y_events,
        _layout=layout,
    )
    if layout.ode_order == 2:
        solution.y, dy = np.split(solution.y, 2)
        solution._slopes = dy, None
    if dense:
        piece = Piece(result.sol.ts[[0, -1]], _Interpolant(result.sol, y0, layout))
        solution._posterior = Posterior([piece], 1.0 if t_end >= t0 else -1.0)
    return solution
