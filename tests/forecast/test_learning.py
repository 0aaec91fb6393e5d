"""What the forecasters learn, and how their bars grow."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.signal import lfilter
from tqdm import tqdm

from probode import diagnostics
from probode.forecast import Autoregression, NeuralODE, OneShotLSTM, Persistence, RecursiveLSTM
from probode.forecast.training import train
from probode.forecast.uncertainty import DRIFTING, RETRACING, TRENDING, change_by_lead, novelty

SMALL = {"members": 1, "hidden_size": 16, "batch_size": 200, "epochs": 4, "rng": 0}


def relative_error(mean, truth):
    return np.linalg.norm(mean - truth) / np.linalg.norm(truth)


def test_the_lstm_follows_a_relaxation_oscillator_that_autoregression_cannot():
    van_der_pol = lambda t, y: [y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]]
    y = solve_ivp(van_der_pol, (0, 45), [2, 0], t_eval=np.linspace(0, 45, 900), rtol=1e-9, atol=1e-9).y
    lstm = RecursiveLSTM(window=30, **SMALL).fit(y[:, :700])
    assert relative_error(lstm.predict(200).mean, y[:, 700:]) < 0.05
    assert relative_error(Autoregression().fit(y[:, :700]).predict(200).mean, y[:, 700:]) > 0.3


@pytest.mark.parametrize("kind", [RecursiveLSTM, OneShotLSTM])
def test_a_trend_is_followed_out_of_the_training_range(kind):
    t = np.linspace(5, 20, 900)
    y = (t**2 - 25) / (np.log(t**2 + 1) - 2)
    assert relative_error(kind(**SMALL).fit(y[:800]).predict(100).mean, y[800:]) < 1e-3


def test_only_the_last_point_bypasses_the_cell():
    y = np.sin(0.2 * np.arange(200))
    model = RecursiveLSTM(**SMALL | {"epochs": 1}).fit(y)
    model._fitted[0][0].layer.weight_ih_l0.data.zero_()
    other = np.random.default_rng(0).normal(size=200)
    changes = [model.predict(10, history=past).mean - past[-1] for past in (y, other)]
    np.testing.assert_allclose(*changes, atol=1e-9)


@pytest.mark.parametrize("look_ahead", [1, 5])
def test_random_look_ahead_teaches_the_average_of_the_next_points(look_ahead):
    model = RecursiveLSTM(window=4, patch=1, look_ahead=look_ahead, **SMALL | {"epochs": 1})
    next_point = model.fit(np.arange(1000)).predict(1, history=np.arange(500)).mean
    assert next_point.item() - 499 == pytest.approx((look_ahead + 1) / 2, abs=0.4)


@pytest.mark.parametrize(("kind", "batch_size"), [(RecursiveLSTM, 100), (OneShotLSTM, 32)])
def test_the_published_settings_train(kind, batch_size):
    assert (kind.published().window, kind.published().batch_size) == (100, batch_size)
    y = np.sin(0.3 * np.arange(405))
    model = kind.published(window=10, learning_rate=0.02, epochs=15, rng=0).fit(y[:400])
    assert relative_error(model.predict(5).mean, y[400:]) < 0.2


def test_training_stops_when_it_stalls_and_keeps_the_best_weights():
    model, errors = torch.nn.Linear(1, 1), iter([3.0, 1.0, 2.0, 4.0, 0.5])

    def epoch():
        return model.bias.data.fill_(next(errors)).item()

    train(model, epoch, epochs=5, patience=2, bar=tqdm(disable=True))
    assert model.bias.item() == 1 and list(errors) == [0.5]


def test_delays_let_the_neural_ode_oscillate_on_a_scalar_series():
    y = np.sin(0.1 * np.arange(360))
    assert relative_error(NeuralODE(members=1, epochs=3, rng=0).fit(y[:300]).predict(60).mean, y[300:]) < 0.05


def test_the_bars_of_a_noisy_recurrence_match_its_theoretical_spread():
    y = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(20, 2000)))
    result = Autoregression(lags=1).fit(y[:, :1990]).predict(10)
    theory = np.sqrt((1 - 0.64 ** np.arange(1, 11)) / 0.36)
    ratio = result.std.mean(axis=0) / theory
    assert ratio.min() > 1 and ratio.max() < 1.7
    assert diagnostics.score(result, y[:, 1990:]).holds


def test_bars_grow_along_a_trend_and_level_off_on_an_oscillation():
    t = np.arange(1200.0)
    for y in (t, np.sin(t / 5)):
        assert diagnostics.score(Persistence().fit(y[:400]).predict(800), y[400:]).holds


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (lambda t: np.sin(t) ** 3, RETRACING),
        (lambda t: np.sin(t) + 0.1 * np.random.default_rng(0).normal(size=len(t)), RETRACING),
        (lambda t: np.exp(-t / 50) * np.sin(t), DRIFTING),
        (np.sqrt, TRENDING),
    ],
)
def test_a_cycle_is_told_from_a_drift_and_a_trend(series, expected):
    assert novelty(torch.tensor(series(0.0317 * np.arange(1000)))[:, None], 850, 50) == expected


def test_the_bars_follow_a_forecast_that_runs_away():
    y = 1.05 ** np.arange(700)
    noisy = y[:100] * (1 + 1e-3 * np.random.default_rng(0).normal(size=100))
    result = Autoregression(lags=1).fit(noisy).predict(600)
    assert (abs(result.mean - y[100:]) < 3 * result.std)[0, 100:].all()


def test_the_neural_odes_bars_cover_a_trend():
    y = np.log1p(np.linspace(0, 9, 450))
    assert diagnostics.score(NeuralODE(epochs=2, rng=0).fit(y[:300]).predict(150), y[300:]).coverage > 0.9


def test_change_by_lead_matches_its_definition():
    y = np.random.default_rng(0).normal(size=(31, 2)).cumsum(axis=0)
    expected = [np.sqrt(np.mean((y[lead:] - y[:-lead]) ** 2, axis=0)) for lead in range(1, 16)]
    np.testing.assert_allclose(change_by_lead(torch.tensor(y)), expected)
