"""The figures in docs/inference.md: python docs/benchmarks/inference.py [speed] [starts] [coverage]"""

import sys
import time
import warnings

import numpy as np
import scipy.integrate
import scipy.optimize

import probode


def lotka_volterra(t, y, a, b, c, d):
    return [a * y[0] - b * y[0] * y[1], d * y[0] * y[1] - c * y[1]]


def pendulum(t, y, length):
    return [y[1], -9.81 / length * np.sin(y[0])]


def fitzhugh_nagumo(t, y, a, b, c):
    return [c * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - a + b * y[1]) / c]


# name: fun, last time, y0, true parameters, observed components
PROBLEMS = {
    "Pendulum, angle observed": (pendulum, 10, [np.pi / 4, 0], [3.0], [0]),
    "FitzHugh-Nagumo": (fitzhugh_nagumo, 20, [-1, 1], [0.2, 0.2, 3.0], [0, 1]),
    "Lotka-Volterra": (lotka_volterra, 10, [1, 1], [1.5, 1.0, 3.0, 1.0], [0, 1]),
}
NOISE, COUNT = 0.1, 100


def simulate(name, rng):
    """The first five arguments of `fit`, the truth and what is observed."""
    fun, end, y0, truth, seen = PROBLEMS[name]
    t = np.linspace(0, end, COUNT + 1)[1:]
    exact = scipy.integrate.solve_ivp(fun, (0, end), y0, "DOP853", t, args=truth, rtol=1e-11, atol=1e-12).y
    return (fun, (0, end), y0, t, rng.normal(exact[seen], NOISE)), np.array(truth), seen


def least_squares(problem, start, seen):
    fun, span, y0, t, data = problem

    def residuals(params):
        sol = scipy.integrate.solve_ivp(fun, span, y0, "LSODA", t, args=params, rtol=1e-8, atol=1e-10)
        return (sol.y[seen] - data).ravel() if sol.success else np.full(data.size, 1e3)

    return scipy.optimize.least_squares(residuals, start, bounds=(0, np.inf), diff_step=1e-5, max_nfev=100).x


def recovery(estimate, guesses, best):
    """The share of the guesses that lead to within one std of the best optimum, and the median time."""
    found, seconds = [], []
    for guess in guesses:
        began = time.process_time()
        found.append((abs(estimate(guess) - best.params) < best.std).all())
        seconds.append(time.process_time() - began)
    return f"{np.mean(found):.0%} in {np.median(seconds):.2f} s"


def compare_starts(name):
    rng = np.random.default_rng(0)
    problem, truth, seen = simulate(name, rng)
    best = probode.fit(*problem, truth, observe=seen, tempering=False)
    assert (abs(best.params - truth) < 4 * best.std).all()
    near, far = (truth * 10 ** rng.uniform(-decades, decades, (50, len(truth))) for decades in (0.5, 1))
    tempered = lambda guess: probode.fit(*problem, guess, observe=seen).params
    plain = lambda guess: probode.fit(*problem, guess, observe=seen, tempering=False).params
    scipys = lambda guess: least_squares(problem, guess, seen)
    cells = (
        recovery(*case, best) for case in ((tempered, near), (plain, near), (scipys, near), (tempered, far))
    )
    print(f"| {name} | {' | '.join(cells)} |")


def starts():
    print("| Problem | `fit` | Without tempering | `least_squares` | `fit`, from ÷10 to ×10 |")
    for name in PROBLEMS:
        compare_starts(name)


def coverage():
    for name in PROBLEMS:
        rng, covered = np.random.default_rng(1), []
        for _ in range(200):
            problem, truth, seen = simulate(name, rng)
            low, high = probode.fit(*problem, 1.3 * truth, observe=seen).interval(0.95).T
            covered.append((low <= truth) & (truth <= high))
        print(f"| {name} | {', '.join(f'{share:.1%}' for share in np.mean(covered, axis=0))} |")


def least_time(function):
    function()
    times = []
    for _ in range(30):
        began = time.process_time()
        function()
        times.append(time.process_time() - began)
    return min(times)


def with_probdiffeq(fun, y0, grid, data, params):
    """The value and gradient, compiled: dense EK1 of order 4 and unit diffusion, with data on the grid."""
    import jax
    import jax.numpy as jnp
    from probdiffeq import ivpsolve
    from probdiffeq import probdiffeq as pd

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    @jax.value_and_grad
    def likelihood(params):
        ode = pd.ode(lambda y, /, *, t: jnp.asarray(fun(t, y, *params)))
        start, _ = pd.jetexpand_ode_padded_scan(num=4)(ode, (jnp.asarray(y0, float),), t=0.0)
        model = pd.state_space_model_dense()
        strategy, constraint = pd.strategy_smoother_fixedinterval(), model.constraint_ode_ts1(ode)
        solve = ivpsolve.solve_fixed_grid(solver=pd.solver(strategy=strategy, constraint=constraint))
        sol = solve(model.prior_wiener_integrated(start), grid=jnp.asarray(grid))
        loss = pd.loss_lml_timeseries(average_pdfs=False, solve_triu=jax.scipy.linalg.solve_triangular)
        return loss(data.T, posterior=sol.solution_full, std=jnp.full(data.T.shape, NOISE))

    likelihood(params)
    return lambda: jax.block_until_ready(likelihood(params))


def speed():
    rng, truth, grid = np.random.default_rng(0), np.array([1.5, 1.0, 3.0, 1.0]), np.linspace(0, 10, 201)
    exact = probode.solve_ivp(lotka_volterra, (0, 10), [1, 1], t_eval=grid, args=truth, rtol=1e-9).y
    problem, params = (lotka_volterra, (0, 10), [1, 1], grid, rng.normal(exact, NOISE)), 1.02 * truth
    options = {"noise": NOISE, "step": 0.05, "diffusion": 1.0}
    prepared = probode.Likelihood(*problem, params, **options)
    calls = {
        "`Likelihood.value_and_gradient`": lambda: prepared.value_and_gradient(params),
        "`log_likelihood(gradient=True)`": lambda: probode.log_likelihood(
            *problem, params, gradient=True, **options
        ),
        "probdiffeq under `jit`": with_probdiffeq(lotka_volterra, *problem[2:], params),
    }
    for name, call in calls.items():
        value, gradient = call()
        print(f"| {name} | {1e3 * least_time(call):.2f} | {value:.3f} | {np.linalg.norm(gradient):.1f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("speed", "starts", "coverage"):
        {"speed": speed, "starts": starts, "coverage": coverage}[part]()
