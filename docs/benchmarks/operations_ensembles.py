"""How `solve_ensemble` and `propagate` grow, each beside the fastest peer at the same tolerances."""

from functools import partial
from itertools import pairwise

import numpy as np
import scipy.integrate
from ensembles import lorenz, lorenz_members
from scipy import stats

import probode

TOLERANCES = {"rtol": 1e-4, "atol": 1e-6}
DIFFRAX, SCIPY = "diffrax's Tsit5 under `vmap`", "a loop over SciPy's {}"


def lorenz96(t, y, forcing, xp=np):
    return (xp.roll(y, -1) - xp.roll(y, 2)) * xp.roll(y, 1) - y + forcing


def drug(t, y, absorption):
    return [-absorption * y[0], absorption * y[0] / 30 - 0.9 * y[1] / (4 + y[1])]


def _with_diffrax(fun, t):
    """(y0, parameter) -> paths (N, n, d), without error bars. The first call compiles."""
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    xp = jax.numpy
    fun = partial(fun, xp=xp) if fun is lorenz96 else fun
    term = diffrax.ODETerm(lambda t, y, parameter: xp.asarray(fun(t, y, parameter)))
    options = {"saveat": diffrax.SaveAt(ts=t), "stepsize_controller": diffrax.PIDController(**TOLERANCES)}
    one = lambda *member: diffrax.diffeqsolve(term, diffrax.Tsit5(), t[0], t[-1], None, *member, **options).ys
    compiled = jax.jit(jax.vmap(one))
    return lambda *members: np.asarray(compiled(*members))


def _paths(members=100, times=11, components=None, keep_paths=True):
    fun, (y0, parameter), t = lorenz, lorenz_members(members), np.linspace(0, 1, times)
    if components:
        fun, parameter = lorenz96, parameter / 4
        y0 = np.random.default_rng(0).normal(2, 1, (members, components))
    call = fun, (0, 1), y0, (parameter,), (), t
    paths = partial(_with_diffrax(fun, t), y0, parameter)
    summary = lambda y: [reduce(y, axis=0) for reduce in (np.mean, np.std, np.min, np.max)]
    ours = partial(probode.solve_ensemble, *call, keep_paths=keep_paths, **TOLERANCES)
    return ours, paths if keep_paths else lambda: summary(paths())


def _one_by_one(members, method, doses=(), **options):
    absorptions, t = np.geomspace(0.6, 2, members), np.linspace(0, 48, 49)
    dose = lambda t, y, absorption: y + np.array([300, 0])
    ours = partial(probode.solve_ensemble, drug, (0, 48), [300, 0], (absorptions,), (), t, **TOLERANCES)
    scipys = partial(
        scipy.integrate.solve_ivp, drug, method=method, events=options.get("events"), **TOLERANCES
    )

    def loop():
        for absorption in absorptions.tolist():
            y = [300, 0]
            for a, b in pairwise([0, *doses, 48]):
                y = dose(b, scipys((a, b), y, t_eval=t[a : b + 1], args=(absorption,)).y[:, -1], absorption)

    return partial(ours, tstops=dict.fromkeys(doses, dose) or None, **options), loop


def _propagation(samples=256, times=11, components=None):
    """The mean, the std and three quantiles."""
    fun, start, parameter = lorenz, stats.norm([1, 1, 20], 2), stats.uniform(24, 8)
    if components:
        fun, start, parameter = lorenz96, stats.norm(np.full(components, 2), 1), stats.uniform(6, 2)
    t, levels = np.linspace(0, 1, times), [0.05, 0.5, 0.95]
    paths = _with_diffrax(fun, t)

    def ours():
        probode.propagate(
            fun, (0, 1), start, (parameter,), t, samples=samples, progress=False, **TOLERANCES
        ).quantile(levels)

    def by_hand():
        points = stats.qmc.Sobol(len(start.mean()) + 1).random_base2((samples - 1).bit_length())
        y = paths(start.ppf(points[:, 1:]), parameter.ppf(points[:, 0]))
        return y.mean(axis=0), y.std(axis=0), np.quantile(y, levels, axis=0)

    return ours, by_hand


_crossings = partial(_one_by_one, method="LSODA", events=lambda t, y, absorption: y[1] - 5)
_doses = partial(_one_by_one, method="LSODA", doses=(12, 24, 36))
_called = partial(_one_by_one, method="LSODA", trace=False)
OPERATIONS = [
    ("Ensemble", "members", _paths, 10, 1_000, DIFFRAX),
    ("Ensemble of 16", "components", lambda d: _paths(16, components=d), 10, 300, DIFFRAX),
    ("Ensemble of 100", "times", lambda n: _paths(times=n), 10, 1_000, DIFFRAX),
    ("Running statistics", "members", partial(_paths, times=101, keep_paths=False), 10, 1_000, DIFFRAX),
    ("Ensemble with events", "members", _crossings, 3, 30, SCIPY.format("LSODA")),
    ("Ensemble with three resets", "members", _doses, 3, 30, SCIPY.format("LSODA")),
    ("Ensemble, not traced", "members", _called, 3, 30, SCIPY.format("LSODA")),
    ("`propagate`", "samples, rounded up", _propagation, 32, 1_600, DIFFRAX),
    ("`propagate`, 256 samples", "times", lambda n: _propagation(times=n), 10, 500, DIFFRAX),
    (
        "`propagate`, 256 samples",
        "uncertain components",
        lambda d: _propagation(components=d),
        4,
        30,
        DIFFRAX,
    ),
]
