"""How gradients, likelihoods and fits grow with their sizes, beside the peers that do the same job.

Gradients are in float64 and at equal error: the peer has an rtol of 1e-5, and probode the loosest that is
as accurate in the solution and its gradient. Peers under `jit` are compiled before they are timed, and a
`Likelihood` is likewise made before.
"""

from functools import partial

import numpy as np
import torch
import torchdiffeq
from gradients import LotkaVolterra, Network, relative_error, value_and_gradient
from inference import NOISE, least_squares, lotka_volterra, with_probdiffeq
from torch import nn

import probode
from probode.autograd import odeint

RTOL, TOLERANCES = 1e-5, (10.0 ** -np.arange(2, 7.5, 0.5)).tolist()
RATES = 1.5, 1.0, 3.0, 1.0


class Lorenz96(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.forcing = nn.Parameter(torch.full((d,), 8.0))

    def forward(self, t, y):
        return (y.roll(-1) - y.roll(2)) * y.roll(1) - y + self.forcing


def _uneven(*shape):
    return np.sin(np.arange(1, np.prod(shape) + 1) ** 2.0).reshape(shape)


def _solve_with(solver, model, y0, end, outputs=20):
    y0, t = torch.tensor(y0, requires_grad=True), torch.linspace(0, end, outputs, dtype=torch.float64)
    return partial(value_and_gradient, solver, model.double(), y0, t)


def _as_accurate(solve, found):
    truth = solve(RTOL / 100)
    target = relative_error(found, truth)
    return next(partial(solve, rtol) for rtol in TOLERANCES if relative_error(solve(rtol), truth) <= target)


def _gradients(*problem):
    theirs = partial(_solve_with(torchdiffeq.odeint, *problem), RTOL)
    return _as_accurate(_solve_with(odeint, *problem), theirs()), theirs


def _populations(batch, outputs=20):
    return _gradients(LotkaVolterra(), 1.5 + _uneven(batch, 2) / 2, 10, outputs)


def _populations_beside_diffrax(batch):
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    model, y0 = LotkaVolterra(), 1.5 + _uneven(batch, 2) / 2
    field = diffrax.ODETerm(lambda t, y, rates: jax.numpy.stack(lotka_volterra(t, y.T, *rates), -1))
    saved, control = diffrax.SaveAt(ts=np.linspace(0, 10, 20)), diffrax.PIDController(RTOL, RTOL / 100)

    @jax.jit
    @partial(jax.grad, argnums=(0, 1), has_aux=True)
    def gradient(y0, rates):
        problem = field, diffrax.Tsit5(), 0, 10, None, y0, rates
        y = diffrax.diffeqsolve(*problem, saveat=saved, stepsize_controller=control).ys
        return (y**2).mean(), y

    theirs = lambda: jax.block_until_ready(gradient(y0, np.array(RATES)))
    slopes, y = theirs()
    found = torch.tensor(np.array(y)), torch.tensor(np.concatenate(slopes, axis=None))
    return _as_accurate(_solve_with(odeint, model, y0, 10), found), theirs


def _network(batch=32, widths=(64,), activation=nn.Tanh):
    return _gradients(Network(widths, activation), _uneven(batch, 2), 5)


def ring(t, y, rate, damping, xp=np):
    return rate * (xp.roll(y, 1) - y) - damping * y**3 + 1


def mixture(t, y, weights, xp=np):
    """An oscillator whose force is a sum of basis functions."""
    return [y[1], -y[0] - 0.1 * y[1] + weights @ xp.cos(np.arange(1, len(weights) + 1) * y[0] / 3) / 10]


def driven(t, y, weights):
    """An oscillator whose drive is a Fourier series."""
    return [y[1], -y[0] - y[0] ** 3 - y[1] + weights @ np.cos(np.arange(len(weights)) * np.pi * t / 10)]


def untraceable(t, y, *rates):
    return np.linalg.solve(np.eye(2), lotka_volterra(t, y, *rates))


def _problem(fun, y0, truth, count):
    """The first five arguments of `fit`, and a guess that is 2% off."""
    t = np.linspace(0, 10, count + 1)
    exact = probode.solve_ivp(fun, (0, 10), y0, t_eval=t, args=truth, rtol=1e-8).y
    data = np.random.default_rng(0).normal(exact, NOISE)
    return (fun, (0, 10), y0, t, data), [1.02 * np.array(part) for part in truth]


def _likelihoods(fun, y0, truth, count=100):
    import jax.numpy

    problem, guess = _problem(fun, y0, truth, count)
    ours = probode.Likelihood(*problem, guess, noise=NOISE, step=problem[3], diffusion=1.0)
    in_jax = fun if fun is lotka_volterra else partial(fun, xp=jax.numpy)
    return partial(ours.value_and_gradient, ours.x0), with_probdiffeq(in_jax, *problem[2:], guess)


def _fits(fun, y0, truth, count=100):
    problem, guess = _problem(fun, y0, truth, count)
    flat = (lambda t, y, *weights: fun(t, y, np.array(weights))) if np.ndim(guess[0]) else fun
    theirs = partial(least_squares, (flat, *problem[1:]), np.ravel(guess), slice(None))
    return partial(probode.fit, *problem, guess), theirs


GRADIENT, LIKELIHOOD = "`odeint` and backward", "Likelihood and gradient"
OPERATIONS = [
    (f"{GRADIENT}, Lotka-Volterra", "outputs", partial(_populations, 1), 10, 200, "torchdiffeq"),
    (f"{GRADIENT}, Lotka-Volterra", "in a batch", _populations, 1, 300, "torchdiffeq"),
    (f"{GRADIENT}, Lotka-Volterra", "in a batch", _populations_beside_diffrax, 1, 300, "diffrax"),
    (
        f"{GRADIENT}, Lorenz-96",
        "components and parameters",
        lambda d: _gradients(Lorenz96(d), _uneven(d), 2),
        10,
        1_000,
        "torchdiffeq",
    ),
    (f"{GRADIENT}, 64 tanh units", "in a batch", _network, 32, 300, "torchdiffeq"),
    (
        f"{GRADIENT}, 64 ReLU units",
        "in a batch",
        partial(_network, activation=nn.ReLU),
        4,
        32,
        "torchdiffeq",
    ),
    (f"{GRADIENT}, two tanh layers", "units each", lambda n: _network(widths=(n, n)), 16, 64, "torchdiffeq"),
    (
        LIKELIHOOD,
        "data and steps",
        partial(_likelihoods, lotka_volterra, [1, 1], RATES),
        100,
        1_000,
        "probdiffeq",
    ),
    (LIKELIHOOD, "components", lambda d: _likelihoods(ring, _uneven(d), (1, 0.3)), 2, 3, "probdiffeq"),
    (LIKELIHOOD, "parameters", lambda p: _likelihoods(mixture, [1, 0], [_uneven(p)]), 2, 20, "probdiffeq"),
    ("`fit`", "data times", partial(_fits, lotka_volterra, [1, 1], RATES), 100, 2_000, "least_squares"),
    ("`fit`", "components", lambda d: _fits(ring, _uneven(d), (1, 0.3)), 2, 30, "least_squares"),
    ("`fit`", "parameters", lambda p: _fits(driven, [1, 0], [2 + _uneven(p)]), 1, 2, "least_squares"),
    ("`fit`, untraced", "data times", partial(_fits, untraceable, [1, 1], RATES), 30, 200, "least_squares"),
]
