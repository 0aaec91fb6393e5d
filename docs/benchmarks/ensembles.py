"""Write the figures that docs/ensembles.md includes. Run it on an idle machine.

python docs/benchmarks/ensembles.py [memory] [accuracy] [speed] [gpu]

`speed` and `gpu` need the `benchmarks` extra; `gpu` also the `cuda` extra and JAX's CUDA build.
"""

import bisect
import functools
import resource
import subprocess
import sys
import time

import numpy as np
import scipy.integrate
from report import RESULTS, write_table
from scipy import stats

import probode

SPAN, TIMES = (0.0, 5.0), np.linspace(0, 5, 11)
CHECKED = 200  # members whose error is measured, and on which the loop over SciPy is timed
OURS = "`solve_ensemble`, with error bars"
TARGET = 1e-4  # the median member's RMS error


def lorenz(t, y, rho):
    return [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]


def lorenz_members(count):
    rng = np.random.default_rng(0)
    return rng.normal([1, 1, 20], 2, (count, 3)), rng.uniform(24, 32, count)


def seconds(run, *args):
    """On the clock, and of all threads together."""
    start = time.perf_counter(), time.process_time()
    run(*args)
    return np.subtract((time.perf_counter(), time.process_time()), start)


def with_probode(**options):
    return lambda y0, rho, tol: (
        probode.solve_ensemble(lorenz, SPAN, y0, (rho,), t_eval=TIMES, rtol=tol, atol=tol, **options).y
    )


def with_scipy(method):
    def one(y0, rho, tol):
        return scipy.integrate.solve_ivp(lorenz, SPAN, y0, method, TIMES, args=(rho,), rtol=tol, atol=tol).y

    return lambda y0, rho, tol: np.array([one(*member, tol) for member in zip(y0, rho)])


def with_probdiffeq(linearization, order):
    """Its filter without the smoother, under `jit` and `vmap`."""
    import jax
    import jax.numpy as jnp
    from probdiffeq import ivpsolve
    from probdiffeq import probdiffeq as pd

    jax.config.update("jax_enable_x64", True)

    def one(y0, rho, tol):
        ode = pd.ode(lambda y, /, *, t: jnp.stack(lorenz(t, y, rho)))
        start, _ = pd.jetexpand_ode_padded_scan(num=order)(ode, (y0,), t=SPAN[0])
        model = pd.state_space_model_isotropic() if linearization == "EK0" else pd.state_space_model_dense()
        constraint = (
            model.constraint_ode_ts0(ode) if linearization == "EK0" else model.constraint_ode_ts1(ode)
        )
        run = ivpsolve.solve_adaptive_save_at(
            solver=pd.solver_dynamic(strategy=pd.strategy_filter(), constraint=constraint),
            error=pd.error_residual_std(constraint=constraint),
            control=ivpsolve.control_proportional_integral(),
        )
        solution = run(model.prior_wiener_integrated(start), jnp.asarray(TIMES), atol=tol, rtol=tol)
        return solution.u.mean[0].T, solution.u.std[0]

    @functools.cache
    def compiled(count):
        return jax.jit(jax.vmap(one, in_axes=(0, 0, None))).lower(*lorenz_members(count), 1.0).compile()

    def solve(y0, rho, tol):
        return np.asarray(compiled(len(y0))(y0, rho, float(tol))[0])

    solve.compile_for = compiled
    return solve


def tune(name, solve, few, truth):
    """(seconds, name, tolerance) at the loosest tolerance that meets `TARGET`."""

    def error(tol):
        return np.median(np.sqrt(np.mean((solve(*few, tol) - truth) ** 2, axis=(1, 2))))

    tolerances = 10 ** np.arange(-3, -9, -0.125)
    tol = tolerances[bisect.bisect(tolerances, False, key=lambda tol: bool(error(tol) <= TARGET))]
    taken = seconds(solve, *few, tol)
    print(
        f"{name:40} tol {tol:.1e}, error {error(tol):.1e}, {taken[1] / CHECKED * 1e3:.3f} ms a member",
        flush=True,
    )
    return taken, name, tol


def compare(families, count):
    """The `seconds` on all members of each family's setting that is fastest on a few."""
    y0, rho = lorenz_members(count)
    few = y0[:CHECKED], rho[:CHECKED]
    truth, times = with_scipy("DOP853")(*few, 1e-12), {}
    for family in families:
        taken, name, tol = min((tune(*item, few, truth) for item in family.items()), key=lambda x: x[0][1])
        if "SciPy" in name:
            times[name] = taken * count / CHECKED
            continue
        if "probdiffeq" in name:
            family[name].compile_for(count)
        times[name] = min((seconds(family[name], y0, rho, tol) for _ in range(2)), key=lambda x: x[0])
    return times


def probdiffeqs():
    settings = ("EK0", 3), ("EK0", 4), ("EK0", 5), ("EK1", 6)
    return {f"probdiffeq's {kind} filter of order {q}": with_probdiffeq(kind, q) for kind, q in settings}


def speed(count=10_000):
    solvers = {OURS: with_probode(), "The same on one thread": with_probode(workers=1)}
    solvers |= {f"A loop over SciPy's {method}": with_scipy(method) for method in ("RK45", "DOP853", "LSODA")}
    times = compare([*({name: solve} for name, solve in solvers.items()), probdiffeqs()], count)
    (clock, cpu), (peer, (_, peers_cpu)) = times[OURS], times.popitem()
    rows = [[name, _rounded(taken), _rounded(taken / clock)] for name, (taken, _) in times.items()]
    write_table("ensemble_speed", ["Solver", "Seconds", "Times probode's"], rows)
    with (RESULTS / "ensemble_speed.txt").open("a") as page:
        page.write(
            f"\nUnder `jit` and `vmap`, on its fastest setting tried, {peer} takes "
            f"{_rounded(peers_cpu / cpu)} times probode's CPU time, summed over threads.\n"
        )


def _rounded(number):
    return f"{float(f'{number:.2g}'):g}"


def gpu():
    y0, rho = lorenz_members(65_536)
    cpu, device = (probode.solve_ensemble(lorenz, SPAN, y0, (rho,), device=name) for name in ("cpu", "cuda"))
    print(f"{device.route}; {np.mean(abs(device.y - cpu.y) <= cpu.std):.2%} within one std of the CPU's")
    for name, taken in compare([{OURS: with_probode(device="cuda")}, probdiffeqs()], len(y0)).items():
        print(f"{name}: {taken[0]:.2f} s")


def million():
    y0, rho = lorenz_members(1_000_000)
    assert probode.solve_ensemble(lorenz, (0, 1), y0, (rho,), keep_paths=False).success.all()


def memory():
    subprocess.run([sys.executable, __file__, "million"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    (RESULTS / "ensemble_memory.txt").write_text(
        f"A million members over [0, 1] with 101 outputs and `keep_paths=False` take {peak:.0f} MB, "
        "the whole process included.\n"
    )


def lotka_volterra(t, y, a, c):
    return [a * y[0] - y[0] * y[1], y[0] * y[1] - c * y[1]]


def pendulum(t, y, g):
    return [y[1], -g * np.sin(y[0])]


def accuracy():
    """Against 100,000 pseudo-random draws, solved as one system by SciPy's DOP853."""
    times, rng = np.linspace(0, 10, 101), np.random.default_rng(1)
    problems = {
        "Lotka-Volterra: log-normal starts (σ = 0.4), two rates uniform over a factor of two": (
            lotka_volterra,
            [stats.lognorm(0.4), stats.lognorm(0.4)],
            (stats.uniform(1, 1), stats.uniform(2, 2)),
        ),
        "Pendulum: angle uniform in [0.5, 2.5], velocity N(0, 0.3²), g in [7, 12]": (
            pendulum,
            [stats.uniform(0.5, 2), stats.norm(0, 0.3)],
            (stats.uniform(7, 5),),
        ),
        "Pendulum that sometimes goes over the top: angle N(2, 0.5²), velocity N(0, 0.5²)": (
            pendulum,
            [stats.norm(2, 0.5), stats.norm(0, 0.5)],
            (stats.uniform(7, 5),),
        ),
    }
    rows = []
    for name, (fun, y0, args) in problems.items():
        starts, values = ([x.rvs(100_000, random_state=rng) for x in inputs] for inputs in (y0, args))
        stacked = lambda t, y: np.ravel(fun(t, y.reshape(2, -1), *values))  # noqa: B023
        brute = scipy.integrate.solve_ivp(
            stacked, (0, 10), np.ravel(starts), "DOP853", times, rtol=1e-9, atol=1e-9
        )
        paths = brute.y.reshape(2, -1, len(times))
        mean, std = paths.mean(axis=1), paths.std(axis=1)
        kurtosis = stats.kurtosis(paths, axis=1, fisher=False).max()
        cells = []
        for scheme, digits in (("qmc", 1), ("sigma_points", 0), ("linearization", 0)):
            result = probode.propagate(fun, (0, 10), y0, args, times, scheme=scheme, progress=False)
            errors = (abs(result.y - mean) / std).max(), abs(result.std / std - 1).max()
            cells.append(", ".join(f"{error:.{digits}%}" for error in errors))
            print(result.message, flush=True)
        rows.append([name, *cells, f"{np.sqrt((kurtosis - 1) / 4e5):.1%}"])
    header = ["Problem and inputs", "Default", '`"sigma_points"`', '`"linearization"`']
    write_table("ensemble_accuracy", [*header, "The reference's standard error of the std"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed, memory, million, gpu)}
    # Memory comes first, since a child's peak starts at the size of its parent.
    for name in sys.argv[1:] or ["memory", "accuracy", "speed"]:
        parts[name]()
