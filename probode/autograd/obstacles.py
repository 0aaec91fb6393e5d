"""Find what would make a gradient silently wrong, and raise."""

from collections.abc import Callable

import numpy as np
import torch

from probode.arrays import TINY, Floats
from probode.autograd.field import TorchField
from probode.autograd.recording import PARAMETER, STATE, TIME

Mean = Callable[[Floats], Floats]


def repeats(field: TorchField) -> bool:
    """Whether the function still gives the values that it gave first."""
    t, y, before = field.first
    size = abs(np.nan_to_num(before)).max(initial=0)
    return np.allclose(field(t, y), before, rtol=0, atol=1e3 * field.precision * size, equal_nan=True)


def refuse_changed(field: TorchField) -> None:
    """The adjoint calls the function again, so it must still be what it was."""
    if not repeats(field):
        raise RuntimeError(
            "`fun` has changed since the solve, so its gradient would be wrong. Call "
            "backward() before you change what it reads, or pass what changes through `args`."
        )


def refuse_escapes(field: TorchField, mean: Mean, nodes: Floats) -> None:
    """Where values leave autograd, compare its derivatives with differences."""
    if not field.escapes & (STATE | PARAMETER):
        return
    rng, step = np.random.default_rng(0), field.precision ** (1 / 3)
    times = nodes[0] + (nodes[-1] - nodes[0]) * np.array([0.09, 0.31, 0.53, 0.71, 0.97])
    for t, y in zip(times, mean(times)):
        weights = rng.standard_normal(len(y))
        state = torch.from_numpy(y)  # shares its memory with y
        inputs = [state, *field.parameters.values()]
        field.linearize(t, y)(weights, pulled := np.empty(len(y) + field.parameter_count))
        slopes = np.split(pulled, np.cumsum([x.numel() for x in inputs])[:-1])
        middle = field(t, y)
        for tensor, slope in zip(inputs, slopes):
            data, saved = tensor.data, tensor.detach().clone()  # `data` leaves the version alone
            signs = torch.from_numpy(rng.choice([-1.0, 1.0], tuple(tensor.shape))).to(saved)
            move = step * signs * (saved.abs() + (saved == 0))
            try:
                data.copy_(saved + move)
                ahead = weights @ (field(t, y) - middle)
                data.copy_(saved - move)
                behind = weights @ (middle - field(t, y))
            finally:
                data.copy_(saved)
            expected = slope @ move.double().numpy(force=True).ravel()
            allowed = (
                abs(ahead - behind) + 1e-3 * abs(ahead) + 100 * field.precision * abs(weights) @ abs(middle)
            )
            if abs((ahead + behind) / 2 - expected) > allowed:
                raise RuntimeError(
                    f"Autograd misses how `fun` depends on {'y' if tensor is state else 'a parameter'}: it "
                    "passes through torch.tensor(), float(), .item(), .detach(), math or NumPy. Use "
                    "torch's functions, and torch.stack to build the result."
                )


def refuse_moving_jumps(field: TorchField, mean: Mean, nodes: Floats) -> None:
    """A jump in f adds a term to the gradient if its time depends on y or a parameter."""
    if not any(bits & (STATE | PARAMETER) for bits in field.switches) or len(nodes) < 2:
        return
    function = field.taped or field
    slopes = np.array([function(t, y) for t, y in zip(nodes, mean(nodes))])
    scale = abs(slopes).max(axis=0) + TINY

    def distance(a: Floats, b: Floats) -> float:
        return float((abs(a - b) / scale).max())

    steepness = (abs(np.diff(slopes, axis=0)) / scale).max(axis=1) / abs(np.diff(nodes))
    for n in np.argsort(-steepness)[:4]:  # a jump attracts short steps
        ends, values = nodes[n : n + 2].copy(), slopes[n : n + 2].copy()
        for _ in range(30):
            t = ends.mean(keepdims=True)
            value = function(t[0], mean(t)[0])
            side = int(distance(values[0], value) > distance(value, values[1]))
            ends[side], values[side] = t[0], value
        if (jump := distance(*values)) > 1e-3:
            by_state = distance(function(ends[0], mean(ends)[1]), values[0]) > jump / 2
            if by_state or any(bits & TIME and bits != TIME for bits in field.switches):
                raise RuntimeError(
                    f"`fun` jumps at t = {ends[0]:.6g}, a time that depends on y or on a parameter, and the "
                    "gradient would miss that. Smooth the switch, or end the solve there with a terminal "
                    "event, whose time is differentiable, and start a second one."
                )
