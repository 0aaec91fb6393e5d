import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from probode import propagate
from probode.ensemble import sampling


def decay(t, y, rate):
    return -rate * y


def halved(t, y, rate):
    return y[0] - 0.5


@pytest.mark.parametrize("scheme", ["qmc", "sigma_points", "linearization"])
def test_the_time_of_a_crossing(scheme):
    """From y0 = exp(z) it is z + log 2, and the second component is 1 / y0 there."""
    options = {"samples": 256} if scheme == "qmc" else {"scheme": scheme}
    result = propagate(decay, (0, 2), [stats.lognorm(0.05), 2], (1.0,), [2], events=halved, **options)
    (times,), (states,) = result.t_events, result.y_events
    assert_array_equal(times.reached, [1])
    assert_allclose(times.mean, [np.log(2)], rtol=3e-3)
    assert_allclose(times.std_input, [0.05], rtol=0.03)
    assert 0 < times.std_numerical < 1e-3 and states.std_numerical is None
    assert_allclose(times.quantile([0.1, 0.9]), stats.norm(np.log(2), 0.05).ppf([[0.1], [0.9]]), rtol=0.01)
    assert_allclose([states.mean, states.std], [[[0.5, 1]], [[0, 0.05]]], atol=2e-3)
    assert_allclose(states.quantile(0.9), [[0.5, stats.lognorm(0.05).ppf(0.9)]], rtol=0.01)
    assert "event 0 occurs in 100.0% of the solves, first at t = 0.69" in repr(result)


@pytest.mark.parametrize("method", ["auto", "DormandPrince"])
def test_each_occurrence_has_its_probability(method, monkeypatch):
    """sin(π (t - lag)) vanishes at lag, lag + 1 and, in a quarter of the cases, lag + 2."""
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 1)  # so that the blocks see different numbers of them
    events = [lambda t, y, lag: np.sin(np.pi * (y[0] - lag)), lambda t, y, lag: y[0] + 1]
    call = lambda t, y, lag: [1.0], (0, 2.25), [0], (stats.uniform(),), [0]
    result = propagate(*call, events=events, samples=256, max_step=0.3, method=method)
    often, never = result.t_events
    assert_array_equal(often.reached, [1, 1, 0.25])
    assert (abs(often.mean - [0.5, 1.5, 2.125]) < 4 * often.sampling_error).all()
    assert_allclose(often.std, np.array([1, 1, 0.25]) / 12**0.5, rtol=0.05)
    assert_allclose(often.quantile(0.8), [0.8, 1.8, 2.2], atol=0.02)
    assert (often.std_numerical is None) == (method != "auto")
    assert never.quantile([0.1, 0.9]).shape == (2, 0) and result.y_events[1].mean.shape == (0, 1)
    assert "event 1 occurs in none" in repr(result)


def test_the_default_samples_until_a_terminal_event_is_known(monkeypatch):
    monkeypatch.setattr(sampling, "_FIRST", 32)
    spent = lambda t, y, rate: y[0] - 0.5
    spent.terminal = True
    result = propagate(decay, (0, 9), [1.0], (stats.uniform(0.5, 1),), [9], events=spent)
    assert result.solves > 32 and "t_events[0]" in result.message
    assert_allclose(result.t_events[0].mean, np.log(2) * np.log(3), rtol=5e-3)
    assert np.isnan(result.y).all() and "y[0]" not in repr(result)


def test_solves_that_raise_have_no_events():
    def fun(t, y, rate):
        if rate > 1.75:
            raise ValueError("too fast")
        return -rate * y

    with pytest.warns(RuntimeWarning, match="too fast"):
        result = propagate(fun, (0, 1), [1.0], (stats.uniform(1, 1),), events=halved, samples=64)
    assert_array_equal(result.t_events[0].reached, [0.75])


def test_a_complex_state_and_no_events():
    call = decay, (0, 1), [1 + 1j], (stats.uniform(1, 1),)
    result = propagate(*call, events=lambda t, y, rate: y[0].real - 0.5, samples=32)
    assert_allclose(result.y_events[0].mean, [[0.5 + 0.5j]], rtol=1e-6)
    assert 0.35 < result.t_events[0].quantile(0.5) < 0.69
    assert propagate(*call, samples=32).t_events is None
