"""SciPy's and torchdiffeq's calls, on tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probode.autograd.field import as_array, as_tensor
from probode.autograd.flow import Flow
from probode.autograd.recording import tensors_in
from probode.autograd.solution import TensorSolution, as_times
from probode.inputs import check_args, check_times
from probode.ivp import solve_ivp
from probode.sensitivity.mean import solve_mean

_TORCHDIFFEQ_METHODS = (
    *(None, "dopri8", "dopri5", "bosh3", "fehlberg2", "adaptive_heun", "euler", "midpoint", "heun2", "heun3"),
    *("rk4", "explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver"),
)
_OPTIONS = {  # torchdiffeq's name -> that of solve_ivp
    "first_step": "first_step",
    "max_step": "max_step",
    "max_num_steps": "step_budget",
    "step_size": "step",
    "jump_t": "tstops",
}


def _initial_state(y0: Any, fun: Any, args: tuple[Any, ...]) -> Tensor:
    """A y0 that is not a floating tensor takes the dtype and device of the tensors that come with it."""
    if isinstance(y0, Tensor) and y0.is_floating_point():
        return y0
    modules = [item for item in (getattr(fun, "__self__", fun), *args) if isinstance(item, torch.nn.Module)]
    others = [*tensors_in([y0, args]), *(p for module in modules for p in module.parameters())]
    floating = (tensor for tensor in others if tensor.is_floating_point())
    like = next(floating, torch.zeros(0, dtype=torch.float64))
    if y0.is_complex() if isinstance(y0, Tensor) else isinstance(y0, np.ndarray) and np.iscomplexobj(y0):
        raise TypeError("`y0` must be real with torch; solve for torch.view_as_real(y0)")
    state = as_tensor(y0, "y0", like.dtype, like.device)
    return state if state.is_floating_point() else state.to(like.dtype)


def solve_tensors(
    fun: Any, t_span: Any, y0: Any, t_eval: Any, vectorized: bool, **options: Any
) -> TensorSolution:
    """`solve_ivp`, where the function or its inputs belong to torch."""
    args = options["args"] = check_args(options["args"])
    y0, times = _initial_state(y0, fun, args), None if t_eval is None else as_times(t_eval)
    function = (lambda t, y, *args: fun(t, y[..., None], *args)) if vectorized else fun
    events = options["events"]
    flow = Flow(solve_ivp, function, as_times(t_span), y0, options | {"t_eval": times})
    return TensorSolution(flow, times, events, args)


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: Any = None,
    options: dict[str, Any] | None = None,
    event_fn: Callable[..., Any] | None = None,
) -> Any:
    """Solve y' = func(t, y) with torchdiffeq's call, stiff or not, and with gradients.

    Parameters
    ----------
    func : callable or torch.nn.Module
        ``func(t, y)`` returns y', like y.
    y0 : Tensor or tuple of Tensors
        Of any shape; a batch is solved as one system.
    t : Tensor, shape (n,)
        Strictly rising or falling times, of which the first belongs to `y0`.
    rtol, atol : float or Tensor
        As for `solve_ivp`.
    method : str or GPFilter, optional
        One that `solve_ivp` runs itself. torchdiffeq's names are accepted, and mean the default.
    options : dict, optional
        "first_step", "max_step", "max_num_steps", "step_size" and "jump_t", as in torchdiffeq.
    event_fn : callable, optional
        The solve runs in the direction of ``t[1]`` until ``event_fn(t, y)`` is zero.

    Returns
    -------
    Tensor, or a tuple of them
        Of shape ``(n, *y0.shape)``, and differentiable with respect to `y0`, `t` and every tensor that `func`
        reads. With `event_fn`, the event's time and the states at the start and there.

    Raises
    ------
    RuntimeError
        If the solve fails.

    Examples
    --------
    >>> import torch
    >>> from probode.autograd import odeint
    >>> y0 = torch.ones(5, 2, requires_grad=True)
    >>> y = odeint(lambda t, y: -y, y0, torch.tensor([0.0, 0.5, 1.0]))
    >>> y[-1].sum().backward()
    >>> y.shape, round(y0.grad[0, 0].item(), 4)
    (torch.Size([3, 5, 2]), 0.3679)
    """
    if isinstance(y0, tuple):
        return _odeint_of_tuple(func, y0, t, rtol, atol, event_fn, method=method, options=options)
    if unknown := set(options or ()) - set(_OPTIONS):
        raise ValueError(f"`options` may hold {list(_OPTIONS)}, but not {sorted(unknown)}")
    times, y0 = as_times(t), _initial_state(y0, func, ())
    if times.ndim != 1 or len(times) < 1 + (event_fn is not None):
        raise ValueError(f"`t` must be a 1-dimensional tensor of times, but has shape {tuple(times.shape)}")
    given = {_OPTIONS[name]: value for name, value in (options or {}).items()}
    given |= {"rtol": rtol, "atol": atol, "method": "auto" if method in _TORCHDIFFEQ_METHODS else method}
    points = as_array(times)
    if event_fn is None:
        check_times(points, "t", points[0], points[-1])
        flow = Flow(solve_mean, func, times[[0, -1]], y0, given | {"t_eval": points})
    else:
        event: Any = lambda t, y: event_fn(t, y)
        event.terminal, end = True, math.copysign(math.inf, points[1] - points[0])
        flow = Flow(solve_mean, func, as_times([times[0], end]), y0, given | {"events": event})
    if not flow.solution.success:
        raise RuntimeError(flow.solution.message)
    if event_fn is None:
        return flow.at(times, flow.solution.y.T)
    solution: Any = TensorSolution(flow, None, event, ())
    return solution.t_events[0][0], torch.stack([y0, solution.y_events[0][0]])


def _odeint_of_tuple(func: Any, y0: Any, t: Any, rtol: Any, atol: Any, event_fn: Any, **rest: Any) -> Any:
    sizes = [part.numel() for part in y0]

    def join(parts: Any) -> Tensor:
        return torch.cat([part.reshape(-1) for part in parts])

    def split(y: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.reshape((*y.shape[:-1], *like.shape)) for part, like in zip(y.split(sizes, -1), y0))

    def spread(tolerance: Any) -> Any:
        return np.repeat(tolerance, sizes) if isinstance(tolerance, tuple | list) else tolerance

    rest |= {
        "rtol": spread(rtol),
        "atol": spread(atol),
        "event_fn": event_fn and (lambda t, y: event_fn(t, split(y))),
    }
    result = odeint(lambda t, y: join(func(t, split(y))), join(y0), t, **rest)
    return split(result) if event_fn is None else (result[0], split(result[1]))
