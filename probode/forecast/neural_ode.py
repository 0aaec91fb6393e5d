"""A neural ODE: a learned vector field on delay coordinates."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from probode.forecast.forecaster import Forecaster, Layout
from probode.forecast.series import (
    all_windows,
    default_window,
    random_windows,
    require_count,
    typical_change,
)
from probode.forecast.training import HeldOut, log_loss, minimise, train

SEGMENT = 4  # the points that one training example is integrated over
BATCH_SIZE = 256
FEWEST_EXAMPLES = 32
PATIENCE, ITERATIONS_PER_EPOCH = 10, 60
WHITENING_FLOOR = 1e-2  # of the variance; thinner directions hold more noise than signal


class Flow(nn.Module):
    """The flow of z' = f(z), with time in samples. The state z is y at evenly delayed times, newest last."""

    whitening: Tensor  # (state, state)
    speed: Tensor  # (state,), the typical change in one sample

    def __init__(self, dimension: int, delays: int, spacing: int, hidden_size: int) -> None:
        super().__init__()
        self.span, self.spacing = delays * spacing + 1, spacing
        size = (delays + 1) * dimension
        self.network = nn.Sequential(nn.Linear(size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, size))
        self.register_buffer("whitening", torch.eye(size))
        self.register_buffer("speed", torch.ones(size))

    def embed(self, windows: Tensor) -> Tensor:
        return windows[:, -self.span :: self.spacing].flatten(1)

    def field(self, state: Tensor) -> Tensor:
        return self.speed * self.network(state @ self.whitening)

    def integrate(self, state: Tensor, steps: int) -> Tensor:
        """The states (batch, steps, state) after each classical Runge-Kutta step of one sample."""
        states = []
        for _ in range(steps):
            k1 = self.field(state)
            k2 = self.field(state + k1 / 2)
            k3 = self.field(state + k2 / 2)
            state = state + (k1 + 2 * (k2 + k3) + self.field(state + k3)) / 6
            states.append(state)
        return torch.stack(states, dim=1)

    def forward(self, windows: Tensor, steps: int) -> Tensor:
        return self.integrate(self.embed(windows), steps)[None, ..., -windows.shape[2] :]


@dataclasses.dataclass(kw_only=True, eq=False)
class NeuralODE(Forecaster):
    """Learns an autonomous ODE for the series, by differentiating through its solver, and integrates it.

    The field is a network with one hidden layer. `Forecaster` has the methods and further keywords.

    Parameters
    ----------
    delays : int, optional
        How many delayed copies of the series join the state, to stand in for what is not observed,
        such as a velocity or the phase of a forcing. By default 3 for a scalar series, and 0 for a
        vector series, which is taken to be the whole state.
    spacing : int, optional
        How many points lie between those copies. By default 25, or fewer for a short series.
    hidden_size : int
        The width of the hidden layer.
    epochs : int
        The most epochs; each is 60 L-BFGS iterations on a fresh batch.

    Examples
    --------
    >>> import numpy as np
    >>> from probode.forecast import NeuralODE
    >>> t = 0.1 * np.arange(250)
    >>> y = np.array([np.cos(t), np.sin(t)])
    >>> np.allclose(NeuralODE(epochs=2, rng=0).fit(y[:, :200]).predict(50).mean, y[:, 200:], atol=0.05)
    True
    """

    delays: int | None = None
    spacing: int | None = None
    hidden_size: int = 32
    epochs: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden_size", "epochs"):
            setattr(self, name, require_count(name, getattr(self, name)))
        if self.spacing is not None:
            self.spacing = require_count("spacing", self.spacing)
        if self.delays is not None:
            self.delays = require_count("delays", self.delays, least=0)

    def _delays(self, dimension: int) -> int:
        return 3 * (dimension == 1) if self.delays is None else self.delays

    def _spacing(self, length: int) -> int:
        return self.spacing or default_window(length) // 4

    def _layout(self, length: int) -> Layout:
        return Layout(self._delays(1) * self._spacing(length) + 1, SEGMENT, FEWEST_EXAMPLES)

    def _build(self, dimension: int, length: int) -> nn.Module:
        return Flow(dimension, self._delays(dimension), self._spacing(length), self.hidden_size)

    def _train(self, model: Any, series: Tensor, split: int) -> None:
        window = self._layout(len(series)).window
        states = model.embed(all_windows(series[:split], window))
        variances, directions = torch.linalg.eigh(states.T @ states / len(states))
        model.whitening.copy_(directions / (variances + WHITENING_FLOOR).sqrt() / 2)
        model.speed.copy_(typical_change(states, 1))
        held_out = HeldOut(series, split, window)

        def epoch() -> float:
            runs = random_windows(states, SEGMENT + 1, BATCH_SIZE)

            def loss() -> Tensor:
                miss = model.integrate(runs[:, 0], SEGMENT) - runs[:, 1:]
                return log_loss((miss / model.speed).square().mean())

            minimise(loss, model.parameters(), ITERATIONS_PER_EPOCH)
            return held_out.error(model(held_out.windows, held_out.steps)).item()

        with tqdm(total=self.epochs, unit="epoch", disable=not self.progress) as bar:
            train(model, epoch, self.epochs, PATIENCE, bar)
