"""The calls that solve an initial value problem."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from probode import inputs
from probode.field.jacobians import Linearizer
from probode.field.vector_field import VectorField, call_plainly
from probode.layout import Layout
from probode.methods import resolve
from probode.scipy_methods import LSODA_OPTIONS, is_scipys, solve_with_scipy
from probode.solution import Solution
from probode.solve import Request, solve, solve_to_global_error

_FIRST_ORDER = Layout(1, False), Layout(1, True)


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "auto",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    *,
    rtol: Any = 1e-3,
    atol: Any = 1e-6,
    first_step: float | None = None,
    max_step: float = math.inf,
    jac: Any = None,
    jac_sparsity: Any = None,
    step: Any = None,
    tstops: Any = None,
    mass: Any = None,
    invariants: Callable[..., Any] | None = None,
    step_budget: int | None = None,
    global_error: bool = False,
    progress: bool = False,
    trace: bool = True,
    rng: Any = None,
    min_step: float | None = None,
    lband: int | None = None,
    uband: int | None = None,
) -> Solution:
    """Solve y' = fun(t, y) from y(t0) = y0, and say how wrong the answer is.

    The call is that of `scipy.integrate.solve_ivp`. The result adds `std`, the posterior at any
    time, and sample paths.

    Parameters
    ----------
    fun : callable
        ``fun(t, y, *args)`` returns y', shape (d,).
    t_span : (float, float)
        The first and last time, in either order. `fun` is never called outside, except by a
        tableau with nodes outside [0, 1].
    y0 : array_like, shape (d,)
        Real or complex. With a tensor, of any shape, `fun` gets tensors and the result is a
        `probode.autograd.TensorSolution`, which has gradients.
    method : str, GPFilter, ButcherTableau, RungeKuttaGP or Perturbed
        "auto" suits any size, tolerance and stiffness. "EK0", "EK1" and "DiagonalEK1" fix the
        linearization, and a `GPFilter` sets every option. A tableau or its name ("RK4", "DormandPrince",
        "RadauIIA"; see `probode.classical.as_tableau`) runs compiled, and SciPy's six names go to SciPy;
        these give no `std`.
    t_eval : array_like, optional
        The times to return; by default those of the steps. Without `dense_output`, memory
        is then bounded, and ``sol(t)`` and ``sol.sample`` are not available.
    dense_output : bool
        Keep the whole posterior although `t_eval` is given.
    events : callable or list of callables, optional
        ``event(t, y, *args)``, whose zeros are found. Attributes: ``terminal`` (True, or a count),
        ``direction``, and ``reset(t, y, *args)``, which returns the state to go on from.
    vectorized : bool
        Whether `fun` wants y of shape (d, k).
    args : tuple, optional
        More arguments for `fun`, `jac`, `events`, `invariants` and resets.
    rtol, atol : float or array_like, shape (d,)
        Each step's error is kept below ``atol + rtol * abs(y)``.
    first_step, max_step : float, optional
        The size of the first adaptive step, and a bound on all.
    jac : callable or matrix, optional
        ∂fun/∂y, dense or sparse. Used where `fun` is not traced, since a trace has exact derivatives.
    jac_sparsity : matrix, optional
        Where the Jacobian can be nonzero. Spares the search for it where `fun` is not traced.
    step : float or array_like, optional
        A fixed step size, or the times at which steps end.
    tstops : array_like or dict, optional
        Times at which `fun` jumps. A dict maps each to ``reset(t, y, *args)``, which returns the new state.
    mass : matrix, optional
        A constant M, dense or sparse, for M y' = fun(t, y). It may be singular, if the DAE has index 1.
    invariants : callable, optional
        ``invariants(t, y, *args)`` returns quantities that keep their initial values.
    step_budget : int, optional
        The most steps to take. By default the limit is 10⁸ steps, or 4 GB of stored ones.
    global_error : bool
        Solve again with smaller steps until `std` meets `rtol` and `atol` over the whole span.
    progress : bool
        Show a progress bar.
    trace : bool
        With False, `fun` is called for every evaluation, as a function with side effects may need.
    rng : int or numpy.random.Generator, optional
        The seed of a randomised method.
    min_step, lband, uband : optional
        For SciPy's "LSODA".

    Returns
    -------
    Solution
        A failed solve has ``success=False``, a `message`, and the solution so far.

    Examples
    --------
    >>> import numpy as np
    >>> import probode
    >>> sol = probode.solve_ivp(lambda t, y: -y, (0, 2), [1.0], t_eval=[1, 2])
    >>> sol.y.round(3)
    array([[0.368, 0.135]])
    >>> bool(np.all(abs(sol.y - np.exp(-sol.t)) < 2 * sol.std))
    True
    """
    if _belongs_to_torch(fun, y0, args):
        given = locals().copy()
        from probode.autograd.interface import solve_tensors  # which calls back with arrays

        return solve_tensors(**given)
    y0 = inputs.check_state(y0)
    return _solve(_FIRST_ORDER[y0.dtype.kind == "c"], locals())


DEFAULTS: dict[str, Any] = {
    name: entry.default
    for name, entry in inspect.signature(solve_ivp).parameters.items()
    if entry.default is not entry.empty
}


def solve_second_order(
    fun: Callable[..., Any], t_span: Any, y0: Any, dy0: Any, method: Any = "auto", **options: Any
) -> Solution:
    """Solve y'' = fun(t, y, dy) from y(t0) = y0 and y'(t0) = dy0.

    The filter observes y'' directly, so its state is half that of the first-order form.

    Parameters
    ----------
    fun : callable
        ``fun(t, y, dy, *args)`` returns y'', shape (d,).
    t_span : (float, float)
    y0, dy0 : array_like, shape (d,)
    method, **options
        As for `solve_ivp`, without `jac`, `jac_sparsity`, `mass` and `vectorized`. Events, invariants
        and resets take ``(t, y, dy)``; a reset returns ``(y, dy)``. A tolerance may have shape (2 d,).

    Returns
    -------
    Solution
        With `y`, `dy`, `std` and `dy_std` of shape (d, n).

    Examples
    --------
    >>> import probode
    >>> sol = probode.solve_second_order(lambda t, y, dy: -y, (0, 1), [0.0], [1.0])
    >>> sol.y[0, -1].round(3), sol.dy[0, -1].round(3)
    (np.float64(0.841), np.float64(0.54))
    """
    y0, dy0 = inputs.check_state(y0), inputs.check_state(dy0, "dy0")
    if y0.shape != dy0.shape:
        raise ValueError(f"`dy0` must have the shape of `y0`, {y0.shape}, not {dy0.shape}")
    for name in options:
        if name not in DEFAULTS or name in ("jac", "jac_sparsity", "mass", "vectorized"):
            raise TypeError(f"solve_second_order() got an unexpected keyword argument '{name}'")
    state = np.concatenate([y0, dy0])
    layout = Layout(2, state.dtype.kind == "c")
    given = {"fun": fun, "t_span": t_span, "y0": state, "method": method}
    return _solve(layout, DEFAULTS | options | given)


def _belongs_to_torch(fun: Any, y0: Any, args: Any) -> bool:
    if (torch := sys.modules.get("torch")) is None:
        return False
    # A NumPy function may well wrap a model or a constant tensor, so those in `args` do not count.
    first = y0[:1] if isinstance(y0, list | tuple) else [y0]
    learnt = [arg for arg in inputs.check_args(args) if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return any(isinstance(value, torch.Tensor | torch.nn.Module) for value in (fun, *first, *learnt))


def _solve(layout: Layout, given: dict[str, Any]) -> Solution:
    if is_scipys(given["method"]):
        return solve_with_scipy(layout, given)
    for name in LSODA_OPTIONS:
        if given[name] is not None:
            raise ValueError(f"`{name}` is an option of method='LSODA' only")
    problem = pose(layout, given)
    t_eval, events = given["t_eval"], given["events"]
    if t_eval is not None:
        t_eval = inputs.check_times(t_eval, "t_eval", problem.t0, problem.t_end)
    if math.isinf(problem.t_end) and events is None and len(problem.y0):
        raise ValueError("`t_span` may be infinite only with a terminal event")
    request = Request(resolve(given["method"]), t_eval, given["dense_output"], events, given["progress"])
    return (solve_to_global_error if given["global_error"] else solve)(problem, request)


def pose(layout: Layout, given: dict[str, Any]) -> inputs.InitialValueProblem:
    """Check the arguments of `solve_ivp` that describe the problem, and trace its functions."""
    fun, y0, args = given["fun"], layout.to_solver(given["y0"]), inputs.check_args(given["args"])
    inputs.check_fun(fun)
    t0, t_end = inputs.check_span(given["t_span"])
    tolerance = inputs.check_tolerances(given["rtol"], given["atol"], len(y0), layout)
    first_step, budget = given["first_step"], given["step_budget"]
    if first_step is not None:
        first_step = inputs.check_positive(first_step, "first_step")
        if first_step > abs(t_end - t0):
            raise ValueError("`first_step` exceeds bounds.")
    call = layout.call_field if layout.is_complex or layout.ode_order > 1 else call_plainly
    call = layout.call_vectorized if given["vectorized"] else call
    reason = "the state is complex" if layout.is_complex else None if given["trace"] else "trace=False"
    field = VectorField(call, fun, args, t0, y0, size=len(y0), reason=reason, guards=True)
    field.confine(t0, t_end)
    mass, pattern, invariants = given["mass"], given["jac_sparsity"], given["invariants"]
    if mass is not None:
        mass = inputs.check_mass(mass, field, t0, y0, tolerance, layout)
    if pattern is not None:
        pattern = inputs.check_matrix(pattern, "jac_sparsity", len(y0), layout, structure_only=True)
    if invariants is not None:
        invariants = inputs.check_invariants(invariants, args, t0, y0, layout, reason)
    return inputs.InitialValueProblem(
        field,
        Linearizer(field, inputs.check_jac(given["jac"], args, t0, y0, layout), pattern, mass),
        layout,
        args,
        t0,
        t_end,
        y0,
        tolerance,
        first_step,
        inputs.check_positive(given["max_step"], "max_step"),
        inputs.check_step(given["step"], t0, t_end),
        None if budget is None else math.ceil(min(inputs.check_positive(budget, "step_budget"), 2**62)),
        inputs.check_stops(given["tstops"], t0, t_end),
        mass,
        invariants,
        given["rng"],
    )
