"""The compiled solver as a differentiable function of y0, the parameters and the times."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probode.arrays import EPSILON, TINY, Floats
from probode.autograd import obstacles
from probode.autograd.field import TorchField, as_array
from probode.autograd.recording import map_tensors
from probode.inputs import LEAST_RTOL, check_args, check_span, check_state, check_stops
from probode.sensitivity.adjoint import Adjoint
from probode.sensitivity.batch import Batch
from probode.sensitivity.forward import Unsolvable, solve_tangents
from probode.sensitivity.tangents import Taped, with_tangents
from probode.solution import Solution

_MOST_TANGENT_SLOTS = 4000  # beyond this the adjoint is cheaper, although its steps run in Python
_RESTART_WORK = 1e5  # the directions² × slots that cost as much as one restart of a stiff adjoint
_LEAST_ROUNDINGS = 50  # rtol in units of the precision, where f is called in float32
_FIXED_STEP_RTOL = 1e-8  # of the sensitivities, where the solve has no tolerance of its own


class Flow:
    """One solve by `solver`, which takes the arguments of `solve_ivp` and flat arrays.

    `ends` holds t0 and the last time as tensors. `solution` is the result on arrays.
    """

    def __init__(
        self, solver: Callable[..., Solution], fun: Any, ends: Tensor, y0: Tensor, options: dict[str, Any]
    ) -> None:
        if not callable(fun):
            raise TypeError(f"`fun` must be a function fun(t, y), not {fun!r}")
        self.y0, self.ends, span = y0, ends, check_span(as_array(ends))
        self._start = check_state(as_array(y0).flatten())
        args = check_args(options.pop("args", None))
        reason = None if options.pop("trace", True) else "trace=False"
        self._constants = [options.get(name) for name in ("mass", "tstops")]
        recording = torch.is_grad_enabled()
        with torch.no_grad():
            field = self.field = TorchField(fun, args, span[0], y0, reason)
            options = self._options = self._on_arrays(options)
            if recording and (y0.requires_grad or ends.requires_grad or field.parameters or field.escapes):
                options["dense_output"] = True
            self.solution = self._solve(solver, span)
        self._stops = check_stops(options.get("tstops"), *span)

    def _solve(self, solver: Callable[..., Solution], span: tuple[float, float]) -> Solution:
        """Solve; and again by calls, if the tape turns out not to match the function along the way."""
        field, options, taped = self.field, self._options, self.field.taped
        if taped is None and not obstacles.repeats(field):
            raise ValueError("`fun` gives different values for the same t and y; is dropout switched on?")
        if taped is None and not field.is_double:  # tighter, it would chase rounding errors
            factor = max(_LEAST_ROUNDINGS * field.precision / (np.min(options["rtol"]) or np.inf), 1.0)
            options["rtol"], options["atol"] = factor * options["rtol"], factor * options["atol"]
        solution = solver(taped or field, span, self._start, **options, trace=isinstance(taped, Taped))
        for k in {len(solution.t) // 2, len(solution.t) - 1} if len(solution.t) else ():
            field.audit(solution.t[k], np.array(solution.y[:, k]))
        if field.taped is not taped:
            return self._solve(solver, span)
        if isinstance(taped, Batch):
            solution.route, solution.route_reason = (
                "traced",
                "the arithmetic of one row runs for all, compiled",
            )
        solution.route_reason = field.reason or solution.route_reason
        return solution

    def _on_arrays(self, options: dict[str, Any]) -> dict[str, Any]:
        field, options = self.field, map_tensors(as_array, options)
        for name in ("rtol", "atol"):
            if np.ndim(options[name]):
                options[name] = np.broadcast_to(options[name], field.shape).ravel()
        if callable(options.get("jac")):
            options["jac"] = field.on_arrays(options["jac"], flat=False)
        if callable(options.get("invariants")):
            options["invariants"] = field.on_arrays(options["invariants"])
        if isinstance(stops := options.get("tstops"), Mapping):
            options["tstops"] = {t: reset and field.on_arrays(reset) for t, reset in stops.items()}
        if (events := options.get("events")) is not None:
            options["events"] = [self._event(event) for event in ([events] if callable(events) else events)]
        return options

    def _event(self, event: Any) -> Any:
        converted: Any = self.field.on_arrays(event)
        converted.terminal, converted.direction = (
            getattr(event, "terminal", None),
            getattr(event, "direction", 0),
        )
        if getattr(event, "reset", None) is not None:
            converted.reset = self.field.on_arrays(event.reset)
        return converted

    def mean(self, times: Floats) -> Floats:
        """Shape (times, d)."""
        assert self.solution._posterior is not None
        return self.solution._posterior.mean(times)

    def at(self, times: Tensor, values: Floats) -> Tensor:
        """The mean's `values` (n, d) at `times` as a tensor with gradients, shape ``(n, *y0.shape)``."""
        return _Mean.apply(self, values, times, self.ends, self.y0, *self.field.parameters.values())

    @cached_property
    def nodes(self) -> Floats:
        posterior = self.solution._posterior
        assert posterior is not None
        return np.concatenate([posterior.pieces[0].t[:1], *(piece.t[1:] for piece in posterior.pieces)])

    def slopes(self, times: Floats, states: Floats) -> Floats:
        function = self.field.taped or self.field
        return np.array([function(t, y) for t, y in zip(times, states)]).reshape(states.shape)

    def gradient(self, times: Floats, weights: Floats, with_start: bool) -> Floats:
        """That of Σ weights · mean(times), with respect to y0 and then the flattened parameters."""
        self._refuse_options()
        field, d = self.field, len(self._start)
        obstacles.refuse_moving_jumps(field, self.mean, self.nodes)
        rtol, atol = self._options["rtol"], self._options["atol"]
        if self._options.get("step") is not None:
            rtol, atol = np.minimum(rtol, _FIXED_STEP_RTOL), np.minimum(atol, 1e-3 * _FIXED_STEP_RTOL)
        function: Any = field.taped or field
        if isinstance(function, Taped):
            directions = len(field.parameter_slots) + d * with_start
            if self._tangents_are_cheaper(directions, len(function.code), weights.any(axis=1).sum()):
                return self._by_sensitivities(function, times, weights, directions, rtol, atol)
            function = Batch(function, field.parameter_slots, 1)
        elif function is field:
            obstacles.refuse_changed(field)
            obstacles.refuse_escapes(field, self.mean, self.nodes)
        relative = np.min(rtol) > 10 * LEAST_RTOL
        accuracy = np.min(rtol) if relative else np.min(atol) / (abs(self._start).max() or 1)
        precision = field.precision if function is field else EPSILON
        adjoint = Adjoint(function.linearize, self.mean, self.nodes, float(accuracy), precision)
        return adjoint.run(times, weights, [t for t, _ in self._stops], field.parameter_count)

    def _tangents_are_cheaper(self, directions: int, slots: int, outputs: int) -> bool:
        """Stiff tangents all meet in one factorisation, while a stiff adjoint starts anew at each output."""
        if directions * slots <= _MOST_TANGENT_SLOTS:
            return True
        return self.solution.njev > 0 and directions**2 * slots <= _RESTART_WORK * min(outputs, 1000)

    def _refuse_options(self) -> None:
        mass, stops = self._constants
        if mass is not None:
            raise NotImplementedError("A solve with `mass` has no gradient; solve for y' inside `fun`.")
        resets = [reset for _, reset in self._stops]
        resets += [getattr(event, "reset", None) for event in self._options.get("events") or ()]
        if any(resets) or getattr(stops, "requires_grad", False):
            raise NotImplementedError(
                "Resets and the times in `tstops` have no gradient. Solve from one stop or terminal event "
                "to the next, and change the state in torch between the solves."
            )

    def _by_sensitivities(
        self, taped: Taped, times: Floats, weights: Floats, k: int, rtol: Any, atol: Any
    ) -> Floats:
        """With k tangents: those of the parameters, and then those of y0 if it needs them."""
        slots, d = self.field.parameter_slots, len(self._start)
        p = len(slots)
        seeds = np.maximum(abs(np.append(taped.values[slots], self._start)), 1.0)[:k]
        start = np.zeros((k + 1, d))
        start[0], start[1 + p :] = self._start, np.diag(seeds[p:]).reshape(k - p, d)
        system = with_tangents(taped, d, k, slots, seeds[:p])
        options = {
            "tstops": [t for t, _ in self._stops],
            "max_step": abs(np.diff(self.nodes)).max(initial=TINY),
        }
        try:
            states, _ = solve_tangents(system, self.nodes[0], start, times, rtol, atol, **options)
        except Unsolvable as cause:
            raise RuntimeError(f"The sensitivity equations failed: {cause}") from None
        gradient = np.einsum("nkd,nd->k", states[:, 1:], weights) / seeds
        return np.concatenate([gradient[p:], np.zeros(p + d - k), gradient[:p]])


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flow: Flow, values: Floats, times: Tensor, ends: Tensor, *inputs: Tensor) -> Tensor:
        ctx.flow, ctx.values = flow, values
        ctx.save_for_backward(times, ends, *inputs)  # so that a change in place raises
        return flow.field.tensor(values).reshape(len(values), *flow.field.shape)

    @staticmethod
    def backward(ctx: Any, output: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("A solve has first derivatives only, so create_graph=True cannot work.")
        flow, (times, ends, *inputs) = ctx.flow, ctx.saved_tensors
        needs_times, needs_ends, needs_start, *needs_parameters = ctx.needs_input_grad[2:]
        t, weights = as_array(times), as_array(output).reshape(ctx.values.shape)
        sizes = [tensor.numel() for tensor in inputs]
        gradient = np.zeros(sum(sizes)) * weights.sum()  # NaN stays NaN
        if (
            (needs_ends or needs_start or any(needs_parameters))
            and weights.any()
            and not np.isnan(gradient[0])
        ):
            gradient = flow.gradient(t, weights, needs_start or needs_ends)
        parts = np.split(gradient, np.cumsum(sizes)[:-1])
        by_time = (flow.slopes(t, ctx.values) * weights).sum(axis=1) if needs_times else np.zeros(len(t))
        by_ends = np.array([-parts[0] @ flow.field.first[2], 0.0])
        pairs = zip((by_time, by_ends, *parts), (times, ends, *inputs))
        return None, None, *(torch.from_numpy(part).reshape(like.shape).to(like) for part, like in pairs)
