"""Compare every forecaster and the GP filter: python docs/benchmarks/forecasts.py [--cache FOLDER]

Prints the tables of docs/forecasting.md, and draws its figures beside this file. The fits take about
40 minutes on one core; with --cache they are kept, so that an interrupted run can go on.
After a change to the solver, --filter rewrites the page's rows of the GP filter in seconds, and fits nothing.
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import scipy.integrate

import probode
from probode import diagnostics, forecast
from probode.forecast import Forecast, OneShotLSTM, RecursiveLSTM

PAGE = Path(__file__).parents[1] / "forecasting.md"
POINTS, TRAINING, HORIZON = 3000, 2000, 100

CAVEATS = """\
The reported errors are those of Renaud and Bui-Thanh (2020). The report gives no time spans or
parameters, so ours are not theirs and the comparison is loose. The GP filter knows the equation and
the initial value, and sees no data; the forecasters see data, and not the equation."""


class Problem(NamedTuple):
    name: str
    series: tuple[str, ...]  # the names of the observed components, which come first
    fun: Callable
    t_span: tuple[float, float]
    y0: list[float]
    pointwise: bool = False  # whether mean(|error| / |y|) is sound; otherwise relative L2

    @property
    def t(self):
        return np.linspace(*self.t_span, POINTS)

    def truth(self):
        tight = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-14}
        solution = scipy.integrate.solve_ivp(self.fun, self.t_span, self.y0, t_eval=self.t, **tight)
        return solution.y[: len(self.series)]

    def percent_error(self, mean, truth):
        if self.pointwise:
            return 100 * np.mean(np.abs((mean - truth) / truth), axis=1)
        return 100 * np.linalg.norm(mean - truth, axis=1) / np.linalg.norm(truth, axis=1)


def first_order(t, y):
    return (2 * t * y / (t**2 + 1) - 2 * t) / (2 - np.log(t**2 + 1))


def damped(t, y):
    return [y[1], -2 * np.sin(3 * t) - 2 * y[1] - 17 * y[0]]


def beats(t, y):
    return [y[1], 20 * np.cos(np.pi * t) - 16 * y[0]]


def lotka_volterra(t, y):
    return [y[0] * (1 - y[1]), y[1] * (y[0] - 1)]


def reactions(t, y):
    first, second = y[0] * y[1], 1.5 * y[1] * y[2]
    return [-first, -first - second, first - second, second]


def pendulum(t, y):
    return [y[1], -np.sin(y[0]) - 0.02 * y[1]]


def fitzhugh_nagumo(t, y):
    return [3 * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - 0.2 + 0.2 * y[1]) / 3]


def epidemic(t, y):
    return [-0.3 * y[0] * y[1], 0.3 * y[0] * y[1] - 0.1 * y[1], 0.1 * y[1]]


PROBLEMS = [
    Problem("first order", ("first order",), first_order, (5, 20), [0], pointwise=True),
    Problem("damped", ("damped",), damped, (0, 15), [2, 2]),
    Problem("beats", ("beats",), beats, (0, 30), [0, 0]),
    Problem("Lotka-Volterra", ("prey", "predator"), lotka_volterra, (0, 30), [1.5, 1], pointwise=True),
    Problem("reactions", ("A", "B", "C", "D"), reactions, (0, 3), [1, 1, 0, 0], pointwise=True),
]
# No default of the LSTMs was tuned on these.
FURTHER_PROBLEMS = [
    Problem("pendulum", ("angle",), pendulum, (0, 60), [2.5, 0]),
    Problem("FitzHugh-Nagumo", ("voltage", "recovery"), fitzhugh_nagumo, (0, 50), [-1, 1]),
    Problem("epidemic", ("S", "I", "R"), epidemic, (0, 90), [0.99, 0.01, 0]),
]

# Percent errors in the order of PROBLEMS, by how many points are forecast at a time.
REPORTED = {
    POINTS - TRAINING: [0.820, 3.58, 6.67, 1.36, 1.72, 2.16, 5.86, 3.51, 0.149],
    HORIZON: [0.121, 7.04, 6.77, np.nan, np.nan, 0.235, 0.328, 0.803, 2.24],
}

# Each is (constructor, seeds).
REFERENCES = {
    "Persistence": (forecast.Persistence, 1),
    "Autoregression": (forecast.Autoregression, 1),
    "GaussianProcess": (forecast.GaussianProcess, 1),
    "NeuralODE": (forecast.NeuralODE, 1),
}
LSTMS = {
    POINTS - TRAINING: {
        "RecursiveLSTM": (RecursiveLSTM, 5),
        "RecursiveLSTM.published": (RecursiveLSTM.published, 1),
        **{
            f"{cell} cell": (partial(RecursiveLSTM, cell=cell), 1)
            for cell in ("GRU", "RNN", "AntisymmetricRNN", "ODERNN")
        },
    },
    HORIZON: {"OneShotLSTM": (OneShotLSTM, 5), "OneShotLSTM.published": (OneShotLSTM.published, 1)},
}
FURTHER_SEEDS = 3
FILTER = "GP filter"


class Run(NamedTuple):
    """One method's answer on the test range of one problem."""

    forecast: Forecast
    error: np.ndarray  # percent, for each series
    bars: diagnostics.Score
    seconds: float


class Bench:
    """Fits each forecaster once, and scores it."""

    def __init__(self, cache):
        self.cache, self.fits = cache, {}
        self.truth = {problem.name: problem.truth() for problem in PROBLEMS + FURTHER_PROBLEMS}

    def fit(self, name, constructor, problem, seed):
        key = f"{name} on {problem.name} {seed}"
        if key not in self.fits and self.cache and (self.cache / f"{key}.txt").exists():
            seconds = float((self.cache / f"{key}.txt").read_text())
            self.fits[key] = forecast.load(self.cache / f"{key}.pt"), seconds
        if key not in self.fits:
            start = time.process_time()
            model = constructor(rng=seed).fit(self.truth[problem.name][:, :TRAINING])
            self.fits[key] = model, time.process_time() - start
            if self.cache:
                model.save(self.cache / f"{key}.pt")
                (self.cache / f"{key}.txt").write_text(str(self.fits[key][1]))
        return self.fits[key]

    def run(self, name, constructor, problem, seed, steps):
        """Forecast the test range `steps` points at a time, each time from the true points before."""
        model, seconds = self.fit(name, constructor, problem, seed)
        y = self.truth[problem.name]
        starts = range(TRAINING, POINTS, steps)
        pieces = [model.predict(steps, history=y[:, start - HORIZON : start]) for start in starts]
        return self.judge(problem, Forecast(*map(np.hstack, zip(*pieces))), seconds)

    def run_filter(self, problem):
        solve = partial(probode.solve_ivp, problem.fun, problem.t_span, problem.y0, t_eval=problem.t)
        solve()  # loads the compiled code
        start = time.process_time()
        solution = solve()
        tested = np.s_[: len(problem.series), TRAINING:]
        return self.judge(
            problem, Forecast(solution.y[tested], solution.std[tested]), time.process_time() - start
        )

    def judge(self, problem, result, seconds):
        truth = self.truth[problem.name][:, TRAINING:]
        return Run(
            result, problem.percent_error(result.mean, truth), diagnostics.score(result, truth), seconds
        )

    def compare(self, methods, problems, steps):
        """For each method, for each problem, the run of each seed."""
        results = {
            name: [
                [self.run(name, make, problem, seed, steps) for seed in range(seeds)] for problem in problems
            ]
            for name, (make, seeds) in methods.items()
        }
        return results | {FILTER: [[self.run_filter(problem)] for problem in problems]}


def line(row):
    return "| " + " | ".join(row) + " |"


def print_table(header, rows):
    print(*map(line, (header, ["---"] * len(header), *rows)), sep="\n", end="\n\n")


def number(value, digits=2):
    if np.isnan(value):
        return "not run"
    return f"{value:.0e}".replace("e-0", "e-") if value < 1e-3 else f"{float(f'{value:.{digits}g}'):g}"


def median_errors(runs):
    return np.concatenate([np.median([run.error for run in seeds], axis=0) for seeds in runs])


def bars_row(name, runs):
    scores = [np.median([run.bars[:2] for run in seeds], axis=0) for seeds in runs]
    every = [run for seeds in runs for run in seeds]
    holds = f"{sum(run.bars.holds for run in every)} of {len(every)}"
    cells = [f"{coverage:.0%} / {number(width)}" for coverage, width in scores]
    return [name, *cells, holds, number(max(run.seconds for run in every))]


def rewrite_filter_rows(bench):
    """The page has three: errors on the five problems, errors on the further ones, and bars."""
    five, further = (bench.compare({}, problems, None)[FILTER] for problems in (PROBLEMS, FURTHER_PROBLEMS))
    rows = [[FILTER, *map(number, median_errors(runs))] for runs in (five, further)]
    lines = [line(row) for row in (*rows, bars_row(FILTER, five))]
    print(*lines, sep="\n")
    text = re.sub(rf"(?m)^\| {FILTER} \|.*$", lambda _: lines.pop(0), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(text, encoding="utf-8")


def print_errors(title, problems, results, reported=None):
    """Print the median error over the seeds, and where autoregression beats the default LSTM."""
    print(f"## {title}: error in percent\n")
    series = [name for problem in problems for name in problem.series]
    errors = {name: median_errors(runs) for name, runs in results.items()}
    rows = [[name, *map(number, values)] for name, values in errors.items()]
    lstm = next(iter(results))
    worst = np.concatenate([np.max([run.error for run in seeds], axis=0) for seeds in results[lstm]])
    rows.insert(1, [f"{lstm}, worst seed", *map(number, worst)])
    if reported:
        rows.insert(0, ["*Reported*", *(number(value, 3) for value in reported)])
    print_table(["", *series], rows)
    wins = np.compress(errors["Autoregression"] < errors[lstm], series)
    print(f"Autoregression beats {lstm} on: {', '.join(wins) or 'none'}.\n")


def print_bars(title, problems, results):
    print(f"## {title}: median coverage / width of the bars, and CPU time\n")
    rows = [bars_row(name, runs) for name, runs in results.items()]
    print_table(["", *(problem.name for problem in problems), "hold", "slowest fit (s)"], rows)


def draw(bench, results):
    """The first series of each problem and its errors over time, and the phase plane of Lotka-Volterra."""
    shown = [
        "RecursiveLSTM",
        "RecursiveLSTM.published",
        "Autoregression",
        "GaussianProcess",
        "NeuralODE",
        FILTER,
    ]
    figure, axes = plt.subplots(len(PROBLEMS), 2, figsize=(10, 10), layout="constrained")
    plane, phase = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for i, (problem, (values, errors)) in enumerate(zip(PROBLEMS, axes)):
        truth, t = bench.truth[problem.name], problem.t
        values.plot(t, truth[0], color="0.75", linewidth=4, label="truth")
        values.axvline(t[TRAINING], color="0.5", linestyle=":")
        values.set(ylabel=problem.series[0], ylim=values.get_ylim())
        errors.set(ylabel="absolute error", yscale="log")
        for name in shown:
            mean = results[name][i][0].forecast.mean
            values.plot(t[TRAINING:], mean[0], linewidth=1, label=name)
            errors.plot(t[TRAINING:], np.abs(mean[0] - truth[0, TRAINING:]), linewidth=1)
            if problem.fun is lotka_volterra:
                phase.plot(*mean, linewidth=1, label=name)
        if problem.fun is lotka_volterra:
            phase.plot(*truth, color="0.75", linewidth=4, label="truth", zorder=0)
    plt.setp(axes[-1], xlabel="t")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    phase.set(xlabel="prey", ylabel="predator")
    plane.legend(loc="outside right center")
    figure.savefig(Path(__file__).with_name("forecasts_series.png"), dpi=80)
    plane.savefig(Path(__file__).with_name("forecasts_phase_plane.png"), dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cache", type=Path, help="a folder to keep the fits in; empty it when the code changes"
    )
    parser.add_argument("--filter", action="store_true", help="only rewrite the page's rows of the GP filter")
    arguments = parser.parse_args()
    if arguments.cache:
        arguments.cache.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.cache)
    if arguments.filter:
        return rewrite_filter_rows(bench)
    print(CAVEATS, end="\n\n")
    for steps, lstms in LSTMS.items():
        title = f"{steps} points at a time"
        results = bench.compare(lstms | REFERENCES, PROBLEMS, steps)
        print_errors(title, PROBLEMS, results, REPORTED[steps])
        print_bars(title, PROBLEMS, results)
        if steps == POINTS - TRAINING:
            draw(bench, results)

        name, (default, _) = next(iter(lstms.items()))
        results = bench.compare({name: (default, FURTHER_SEEDS)} | REFERENCES, FURTHER_PROBLEMS, steps)
        print_errors(f"{title}, further systems", FURTHER_PROBLEMS, results)
        print_bars(f"{title}, further systems", FURTHER_PROBLEMS, results)


if __name__ == "__main__":
    main()
