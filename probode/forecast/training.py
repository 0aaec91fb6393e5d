"""Optimisation with early stopping, shared by the trained forecasters."""

import copy
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from probode.forecast.series import spread_windows

MEMBERS = 5
FEWEST_EXAMPLES = 32  # from which a network can learn
VALIDATION_ORIGINS = 4
LONGEST_VALIDATION = 400
TINY_LOSS = 1e-30  # keeps the logarithm finite on a constant series


class Members(nn.ModuleList):
    """Networks that are trained, and forecast, independently."""

    def forward(self, windows: Tensor, steps: int) -> Tensor:
        return torch.stack([member(windows, steps) for member in self])


class HeldOut:
    """Forecasting tasks on `series[split:]`, long enough to show a recursion that drifts off."""

    def __init__(self, series: Tensor, split: int, window: int) -> None:
        self.steps = min(math.ceil((len(series) - split) * 2 / 3), LONGEST_VALIDATION)
        runs = spread_windows(series[split - window :], window + self.steps, VALIDATION_ORIGINS)
        self.windows, self.truth = runs[:, :window], runs[:, window:]

    def error(self, forecasts: Tensor) -> Tensor:
        """The mean square error of forecasts of shape (..., origins, steps, d)."""
        return (forecasts - self.truth).square().mean((-3, -2, -1)).nan_to_num(math.inf)


def train(model: nn.Module, epoch: Callable[[], float], epochs: int, patience: int, bar: tqdm) -> None:
    """Run `epoch`, which returns the held-out error, until it stalls; keep the best state of `model`."""
    best_error, best_state, stalled = math.inf, copy.deepcopy(model.state_dict()), 0
    for done in range(1, epochs + 1):
        error = epoch()
        stalled += 1
        if error < best_error:
            best_error, best_state, stalled = error, copy.deepcopy(model.state_dict()), 0
        bar.set_postfix(held_out_error=math.sqrt(best_error), refresh=False)
        bar.update()
        if stalled == patience or error == 0:
            bar.update(epochs - done)
            break
    model.load_state_dict(best_state)


def minimise(loss: Callable[[], Tensor], parameters: Iterable[Tensor], iterations: int) -> None:
    """Take L-BFGS steps on `loss`."""
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=iterations, history_size=20, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimizer.step(evaluate)


def log_loss(mean_square: Tensor) -> Tensor:
    """A loss whose gradient keeps its size while the error falls by many orders of magnitude."""
    return (mean_square + TINY_LOSS).log()
