"""Pickles. `python tests/test_storage.py` stores a solution of each kind in the present format.

Files of a format that has been released are never written again.
"""

import gzip
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import probode
from probode import GPFilter, priors, storage

STORED = Path(__file__).parent / "stored"
TIMES = np.array([0.0, 0.013, 0.5, 0.77, 1.0])


def solve(method="auto", y0=(1.0, 0.5), t_span=(0, 1), **options):
    return probode.solve_ivp(lambda t, y: -y * y[::-1], t_span, y0, method, **options)


KINDS = {
    "default": lambda: solve(events=lambda t, y: y[0] - 0.8),
    "reset": lambda: solve("EK1", tstops={0.4: lambda t, y: 2 * y}),
    "complex": lambda: solve(y0=[1j, 0.5]),
    "backward": lambda: solve("DiagonalEK1", t_span=(1, 0)),
    "second order": lambda: probode.solve_second_order(lambda t, y, dy: -y, (0, 1), [1.0], [0.0]),
    "noise": lambda: solve(GPFilter(noise=lambda t, y: 1e-8, calibration="step", smooth=False), step=0.25),
    "drift": lambda: solve(GPFilter(priors.Matern(2, 1.0)), step=0.25),
    "kernel": lambda: solve(GPFilter(RBFKernel(), fit=False), step=0.25),
    "window": lambda: solve(GPFilter.textbook(MaternKernel(), window=2), step=0.25),
    "tableau": lambda: solve("RadauIIA"),
    "chained": lambda: solve(probode.RungeKuttaGP("Midpoint"), step=0.25),
    "exponential": lambda: solve(probode.RungeKuttaGP("Euler", priors.IntegratedOU(1, -300.0)), step=0.5),
    "perturbed": lambda: solve(probode.Perturbed("Heun", paths=4), step=0.25, rng=0),
    "scipy": lambda: solve("DOP853"),
    "lsoda": lambda: solve("LSODA", y0=[0.1, 0.2], t_span=(1, 0)),
}


def answers(sol):
    at, slope = sol(TIMES), sol(TIMES[1:], 1)
    values = {"t": sol.t, "y": sol.y, "mean": at.mean, "slope": slope.mean}
    return values | ({} if sol.std is None else {"std": at.std, "cov": at.cov, "slope std": slope.std})


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        tolerance = 1e-11 if name in ("t", "y", "mean") else 1e-6
        np.testing.assert_allclose(
            found[name], values, atol=tolerance * abs(values).max(), rtol=0, err_msg=name
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_solution_answers_as_the_original(kind):
    sol = KINDS[kind]()
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(sol))))
    assert_same(answers(loaded), answers(sol))
    assert repr(loaded) == repr(sol)
    if sol.std is not None and kind != "perturbed":
        np.testing.assert_allclose(loaded.sample(3, TIMES, 0), sol.sample(3, TIMES, 0), atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_holds_nothing_of_the_solver(kind):
    sol = KINDS[kind]()
    names = {
        word
        for _, word, _ in pickletools.genops(storage.dumps(sol._posterior, sol.kernel))
        if isinstance(word, str)
    }
    assert not [
        name for name in names if name.startswith(("probode.field", "probode.inputs", "scipy", "numba"))
    ]


def test_using_a_solution_does_not_enlarge_its_pickle():
    sol = solve(rtol=1e-9, atol=1e-9)
    before = len(pickle.dumps(sol))
    assert sol(TIMES).cov.any() and sol.sample(2).any()
    assert len(pickle.dumps(sol)) == before < 1000 * (sol.nsteps + 5)


def test_loaded_perturbed_paths_are_those_behind_the_std():
    sol = KINDS["perturbed"]()
    paths = pickle.loads(pickle.dumps(sol)).sample(8, rng=0)
    np.testing.assert_allclose(np.sqrt(np.mean((paths - sol.y) ** 2, axis=0)), sol.std, atol=1e-15)


@pytest.mark.parametrize("method", ["auto", "RK4", "RK45"])
@pytest.mark.parametrize("options", [{"t_eval": TIMES}, {"t_span": (1, 1)}], ids=["t_eval", "no step"])
def test_solutions_without_dense_steps(method, options):
    sol = solve(method, **options)
    loaded = pickle.loads(pickle.dumps(sol))
    np.testing.assert_array_equal(loaded.y, sol.y)
    assert loaded.sol is None if sol.sol is None else np.array_equal(loaded.sol(1), [1.0, 0.5])


def test_marginals_and_tensor_solutions():
    slope = KINDS["second order"]()(0.5, derivative=1)
    assert pickle.loads(pickle.dumps(slope)).mean == slope.mean
    sol = probode.solve_ivp(lambda t, y: -y, (0, 1), torch.ones(2, 2, requires_grad=True))
    assert_same(answers(pickle.loads(pickle.dumps(sol))), answers(sol.numpy()))


def test_a_changed_kernel_is_refused():
    sol = KINDS["kernel"]()
    sol.kernel.lengthscale = 3.0
    with pytest.raises(pickle.PicklingError, match="has changed"):
        pickle.dumps(sol)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", storage.FORMAT + 1)
        data = pickle.dumps(solve())
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(data)


def test_pickling_needs_neither_torch_nor_matplotlib():
    code = (
        "import pickle, sys, probode;"
        "pickle.loads(pickle.dumps(probode.solve_ivp(lambda t, y: -y, (0, 1), [1.0])))(0.5).std;"
        "print({'torch', 'matplotlib', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_stored_solutions_of_every_format_still_open(version):
    stored = pickle.loads(gzip.decompress((STORED / f"solutions-{version}.pickle.gz").read_bytes()))
    for sol, expected in stored.values():
        assert_same(answers(sol), expected)
        if sol.std is not None:
            spread = np.sqrt(np.mean(abs(sol.sample(400, TIMES, 0) - expected["mean"]) ** 2, axis=0))
            np.testing.assert_allclose(spread[:, 1:-1], expected["std"][:, 1:-1], rtol=0.2)


def test_stored_fits_and_ensembles_still_open():
    """Each was stored by release 0.1, with what it then answered."""
    stored = pickle.loads(gzip.decompress((STORED / "results-1.pickle.gz").read_bytes()))
    questions = {
        "Fit": lambda fit: [
            *fit.interval()[0],
            *fit.noise,
            fit.plot().collections[0].get_paths()[0].vertices.max(),
        ],
        "Likelihood": lambda function: np.append(*function.value_and_gradient([1.0])),
        "Ensemble": lambda ensemble: [ensemble.y, ensemble.std, [ensemble.statistics.std] * 2],
        "Propagation": lambda result: [result.y, result.std, result.quantile(0.3)],
    }
    assert len(stored) == 5
    for result, expected in stored:
        np.testing.assert_allclose(questions[type(result).__name__](result), expected, rtol=1e-6)
        assert (
            repr(pickle.loads(pickle.dumps(result))).partition(" at ")[0] == repr(result).partition(" at ")[0]
        )


if __name__ == "__main__":
    solutions = {kind: make() for kind, make in KINDS.items()}
    data = pickle.dumps({kind: (sol, answers(sol)) for kind, sol in solutions.items()})
    (STORED / f"solutions-{storage.FORMAT}.pickle.gz").write_bytes(gzip.compress(data, mtime=0))
