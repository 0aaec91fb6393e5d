"""The filter on kernels: `python docs/benchmarks/kernels.py [speed] [window] [bars]`.

Times are CPU seconds on one thread.
"""

import sys
import time

import gpytorch
import numpy as np
import torch
from further_problems import FURTHER
from gpytorch.kernels import MaternKernel, RBFKernel

import probode
from probode import diagnostics
from probode.kernels import DerivativeKernel
from probode.problems import STANDARD

STEP = 0.025


def forced_decay(t, y):
    return -y + np.sin(2 * t)


def textbook(kernel, steps, **changes):
    method = probode.GPFilter.textbook(kernel, **changes)
    return probode.solve_ivp(forced_decay, (0, steps * STEP), [-1.0], method, step=STEP).y[0, -1]


class SlopeGP(gpytorch.models.ExactGP):
    def __init__(self, rows, data, noise, kernel):
        super().__init__(rows, data, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.kernel = kernel

    def forward(self, rows):
        return gpytorch.distributions.MultivariateNormal(rows.new_zeros(len(rows)), self.kernel(rows))


def slope_gp(kernel, rows, data, noise):
    """An `ExactGP` on rows (t, order), ready to predict."""
    tensors = (torch.tensor(values, dtype=torch.float64) for values in (rows, data, noise))
    with gpytorch.settings.min_fixed_noise(double_value=0.0):  # or it would be 1e-6
        return SlopeGP(*tensors, DerivativeKernel(kernel)).eval()


@torch.no_grad()
def refitting(kernel, steps):
    """The same algorithm with a new `ExactGP` at every step."""
    rows, data, noise = [(0.0, 0), (0.0, 1)], [-1.0, forced_decay(0.0, -1.0)], [0.0, 0.0]

    def predict(t):
        return slope_gp(kernel, rows, data, noise)(torch.tensor([(t, 0), (t, 1)], dtype=torch.float64))

    for t in STEP * np.arange(1, steps + 1):
        prediction = predict(t)
        rows.append((t, 1))
        data.append(forced_decay(t, prediction.mean[0].item()))
        noise.append(prediction.variance[1].item())
    return predict(t).mean[0].item()


def seconds(call, *args, rounds=3, **options):
    """The least time of a call, and its result."""
    times = []
    for _ in range(rounds):
        start, result = time.process_time(), call(*args, **options)
        times.append(time.process_time() - start)
    return min(times), result


def speed():
    print(
        "| Kernel | 2,000 steps | 400 steps | 400 `ExactGP` fits | Ratio | Difference in y |"
        "\n|---|---|---|---|---|---|"
    )
    for kernel in (RBFKernel(), MaternKernel(2.5)):
        kernel = kernel.double().initialize(lengthscale=1.0)
        long, _ = seconds(textbook, kernel, 2000)
        (ours, y), (theirs, refit) = seconds(textbook, kernel, 400, rounds=9), seconds(refitting, kernel, 400)
        print(
            f"| {type(kernel).__name__} | {long:.2f} s | {ours:.3f} s | {theirs:.2f} s "
            f"| {theirs / ours:.0f} | {abs(y - refit):.0e} |"
        )


def window():
    print("| Steps with `window=8` | Time | Per step |\n|---|---|---|")
    textbook(RBFKernel(), 10, window=8)
    for steps in (1_000, 10_000, 100_000):
        taken, _ = seconds(textbook, RBFKernel(), steps, window=8, rounds=1)
        print(f"| {steps:,} | {taken:.2f} s | {1e6 * taken / steps:.0f} µs |")


def bars():
    print(
        "| Problems | Runs that hold | Median error / rtol | Median time | Longest |\n|---|---|---|---|---|"
    )
    method = probode.GPFilter(RBFKernel())
    for label, problems in (("standard", STANDARD), ("further", FURTHER)):
        runs = []
        for problem in (p for p in problems.values() if not p.stiff and len(p.y0) <= 4):
            truth = problem.reference()
            for rtol in (1e-3, 1e-5, 1e-7):
                taken, sol = seconds(problem.solve, rtol, method=method, t_eval=problem.grid(), rounds=1)
                score = diagnostics.score(sol, truth) if sol.success else None
                runs.append((bool(score and score.holds), score.error / rtol if score else np.inf, taken))
                if not runs[-1][0] or taken > 5 or runs[-1][1] > 100:
                    print(
                        f"{problem.name} at {rtol:g}, {taken:.1f} s: {score or sol.message}", file=sys.stderr
                    )
        holds, errors, times = np.transpose(runs)
        print(
            f"| {label} | {holds.sum():.0f} of {len(runs)} | {np.median(errors):.1g} "
            f"| {np.median(times):.1f} s | {times.max():.0f} s |"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("speed", "window", "bars"):
        {"speed": speed, "window": window, "bars": bars}[part]()
        print()
