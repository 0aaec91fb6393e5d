"""The limits of start-up, size and structure."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import scipy.sparse
from operations import SOLVERS
from peers import at_error, least_seconds, with_probode, with_scipy
from report import milliseconds, write_table

import probode
from probode import problems
from probode.diagnostics import score
from probode.problems import STANDARD


def _in_new_process(code, **environment):
    """Seconds and peak megabytes."""
    script = f"import probode; {code}; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    return time.perf_counter() - start, int(output) / 1e3


def _ratio(first, second, rounds=7):
    seconds = least_seconds([first, second], rounds)
    return f"{seconds[0] / seconds[1]:.2f} ({milliseconds(seconds[0])}, {milliseconds(seconds[1])})"


def _calibration_share():
    """The time of a default solve over that of the same steps, smoothed, without the error estimate."""
    from unittest.mock import patch

    from probode.calibration.calibrator import Calibrator

    spent, calibrate, shares = [], Calibrator.__call__, []

    def timed(*arguments):
        start = time.perf_counter()
        bars = calibrate(*arguments)
        spent.append(time.perf_counter() - start)
        return bars

    with patch.object(Calibrator, "__call__", timed):
        for problem in STANDARD.values():
            for rtol in (1e-3, 1e-7):
                runs = []
                for _ in range(5):
                    spent.clear()
                    runs.append((least_seconds([partial(with_probode(problem), rtol)], 1)[0], sum(spent)))
                total, calibration = min(runs)
                shares.append((calibration / (total - calibration), problem.name))
    values = [share for share, _ in shares]
    above = sorted({name for share, name in shares if share > 0.5})
    mean, names = np.exp(np.log(values).mean()), ", ".join(above) or "none"
    return f"{mean:.0%} in the geometric mean; at most {max(values):.0%}; over half on {names}"


def limits():
    first = "probode.solve_ivp(lambda t, y: -y * y, (0, 1), [1.0])"
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (_in_new_process(first, NUMBA_CACHE_DIR=cache)[0] for _ in range(4))
    rows = [["First solve after installing, with the compilation", milliseconds(cold)]]
    rows.append(["Import and first solve in a new process", milliseconds(min(warm))])
    calls = [partial(solve, lambda t, y: -y, (0, 2), [1.0], max_step=0.1) for solve in SOLVERS]
    rows.append(["A scalar solve of 20 steps, over SciPy's RK45", _ratio(*calls, 50)])
    rows.append(["Time that calibration adds to a smoothed solve", _calibration_share()])

    large = [
        partial(p.solve, 1e-5, t_eval=p.grid(11)) for p in map(problems.lorenz96_problem, (100_000, 10_000))
    ]
    rows.append(["Lorenz-96, d = 100,000 over d = 10,000 (rtol 1e-5, 11 outputs)", _ratio(*large, 3)])
    _, peak = _in_new_process(
        "p = probode.problems.lorenz96_problem(100_000); p.solve(1e-5, t_eval=p.grid(11))"
    )
    rows.append(["Peak memory of the larger one", f"{peak:.0f} MB"])
    long = "lambda t, y: [y[1], -y[0]], (0, 1e6), [1, 0], t_eval=range(10**4, 10**6 + 1, 10**4), max_step=0.1"
    seconds, peak = _in_new_process(f"assert probode.solve_ivp({long}).nsteps >= 10**7")
    rows.append(
        ["An oscillator over ten million steps, with 100 outputs", f"{milliseconds(seconds)}, {peak:.0f} MB"]
    )

    problem = problems.brusselator_problem(1000)
    pattern = scipy.sparse.diags_array([1.0] * 5, offsets=[-500, -1, 0, 1, 500], shape=(1000, 1000)).tocsr()
    truth = with_scipy(problem, "Radau", jac_sparsity=pattern)(1e-11)[0]
    for target in (1e-4, 1e-7):
        ours, theirs = (
            at_error(s, truth, target)
            for s in (with_probode(problem), with_scipy(problem, "BDF", jac_sparsity=pattern))
        )
        holds = score(problem.solve(*ours.args, t_eval=problem.grid()), truth).holds
        name = f"Brusselator, d = 1,000, error {target:.0e}, over SciPy's BDF with the sparsity"
        rows.append([name, f"{_ratio(ours, theirs, 3)}; the bars {'hold' if holds else 'fail'}"])

    problem = STANDARD["pleiades"]
    grid, truth = problem.grid(), problem.reference()

    def second_order(rtol):
        start = np.split(problem.y0, 2)
        options = {"t_eval": grid, "rtol": rtol, "atol": rtol / 100}
        sol = probode.solve_second_order(problems.pleiades_acceleration, problem.t_span, *start, **options)
        return np.vstack([sol.y, sol.dy]), None

    for target in (1e-4, 1e-7, 1e-9):
        calls = [at_error(solve, truth, target) for solve in (with_probode(problem), second_order)]
        rows.append(
            [f"Pleiades, error {target:.0e}: first-order form over second-order form", _ratio(*calls)]
        )
    write_table("limits", ["What", "Measured"], rows)
