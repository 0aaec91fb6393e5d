"""How the time of each operation grows."""

from functools import partial
from importlib import import_module

import numpy as np
import scipy.integrate
import scipy.sparse
from peers import at_error, least_seconds, with_probode, with_scipy
from report import milliseconds, write_table

import probode
from probode import problems


def spring(t, y):
    return [y[1], -y[0]]


def _dense_output(n, what):
    t = np.linspace(0, 20, n)
    ours, theirs = (solve(spring, (0, 20), [1, 0], rtol=1e-6, dense_output=True) for solve in SOLVERS)
    if what == "sample":
        return partial(ours.sample, 100, t), partial(np.random.default_rng(0).standard_normal, (100, 2, n))
    return lambda: getattr(ours(t), what), partial(theirs.sol, t) if what == "mean" else None


def _events(n):
    return [partial(solve, spring, (0, np.pi * n), [1, 0], events=lambda t, y: y[0]) for solve in SOLVERS]


def _stops(n):
    def in_legs(y=(1, 0)):
        for t in range(n):
            y = scipy.integrate.solve_ivp(spring, (t, t + 1), y).y[:, -1]

    return partial(probode.solve_ivp, spring, (0, n), [1, 0], tstops=np.arange(n)), in_legs


def _second_order(d):
    force = lambda y: np.roll(y, 1) - 2 * y + np.roll(y, -1) - y**3
    y0, options = np.sin(np.arange(d) ** 2.0), {"t_eval": [10], "rtol": 1e-6}
    ours = partial(probode.solve_second_order, lambda t, y, dy: force(y), (0, 10), y0, 0 * y0, **options)
    first_order = lambda t, u: np.concatenate([u[d:], force(u[:d])])
    return ours, partial(scipy.integrate.solve_ivp, first_order, (0, 10), np.append(y0, 0 * y0), **options)


def _mass(d):
    band = lambda *values: scipy.sparse.diags_array(values, offsets=[-1, 0, 1], shape=(d, d)).tocsr()
    mass, stiffness, y0 = (
        band(1 / 6, 4 / 6, 1 / 6),
        band(1.0, -2.0, 1.0) * d**2,
        np.sin(np.linspace(0, np.pi, d)),
    )
    return partial(probode.solve_ivp, lambda t, y: stiffness @ y, (0, 0.3), y0, mass=mass, t_eval=[0.3]), None


def _default(d):
    problem = problems.lorenz96_problem(d)
    truth = with_scipy(problem, "DOP853")(1e-9)[0]
    return [at_error(solve, truth, 1e-5) for solve in (with_probode(problem), with_scipy(problem, "DOP853"))]


def _stiff(d):
    problem, offsets = problems.brusselator_problem(d), [-d // 2, -1, 0, 1, d // 2]
    pattern = scipy.sparse.diags_array([1.0] * 5, offsets=offsets, shape=(d, d)).tocsr()
    solves = with_probode(problem), with_scipy(problem, "BDF", jac_sparsity=pattern)
    return [partial(solve, 1e-5) for solve in solves]


SOLVERS = probode.solve_ivp, scipy.integrate.solve_ivp
OPERATIONS = [
    ("`sol(t).mean`", "times", partial(_dense_output, what="mean"), 100, 100_000, "RK45"),
    ("`sol(t).std`", "times", partial(_dense_output, what="std"), 100, 100_000, None),
    ("`sol(t).cov`", "times", partial(_dense_output, what="cov"), 100, 100_000, None),
    ("`sol.sample(100, t)`", "times", partial(_dense_output, what="sample"), 100, 5_000, "as many normals"),
    ("Solve with events", "events", _events, 3, 100, "RK45"),
    ("Solve with `tstops`", "stops", _stops, 3, 100, "RK45 from stop to stop"),
    ("Second order", "components", _second_order, 10, 1_000, "RK45"),
    ("Sparse mass matrix", "components", _mass, 10, 1_000, None),
    ("Lorenz-96, at equal error 1e-5", "components", _default, 10, 2_000, "DOP853"),
    ("Brusselator", "components", _stiff, 10, 1_000, "BDF with the sparsity"),
]


def operations(topic):
    """Time the `OPERATIONS` of one module: (name, unit, make, small, large, the peer's name)."""
    rows = []
    for name, unit, make, small, large, peer in import_module(topic).OPERATIONS:
        cells = []
        for size in (small, large, 10 * large):
            ours, *theirs = least_seconds([call for call in make(size) if call], 2)
            cells.append(milliseconds(ours) + "".join(f" ({float(f'{s / ours:.2g}'):g})" for s in theirs))
        rows.append([name, f"{small:,}, {large:,}, {10 * large:,} {unit}", *cells, peer or ""])
    write_table(topic, ["Operation", "Sizes", "Small", "Large", "Ten times larger", "Peer"], rows)
