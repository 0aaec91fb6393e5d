"""
An LSTM against the filter
==========================

How far does a model get that sees only the past of a solution? An LSTM and a linear autoregression
continue a predator-prey cycle from its first two thirds. The filter sees no data, but knows the equation.
"""

# %%
# A tight SciPy solve stands in for the truth. Forecasters need evenly spaced points.

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import probode
from probode import diagnostics, forecast


def lotka_volterra(t, y):
    prey, predator = y
    return [prey * (1 - predator), predator * (prey - 1)]


t = np.linspace(0, 30, 1500)
truth = solve_ivp(lotka_volterra, (0, 30), [3, 1], "DOP853", t_eval=t, rtol=1e-12, atol=1e-12).y
past, future, t_future = truth[:, :1000], truth[:, 1000:], t[1000:]

# %%
# This LSTM is smaller than the default, to keep the example quick. It has seen nearly three cycles
# without noise, and repeats them so well that it hides the truth in the picture.

lstm = forecast.RecursiveLSTM(members=3, epochs=4, rng=0).fit(past).predict(500)
linear = forecast.Autoregression().fit(past).predict(500)
solution = probode.solve_ivp(lotka_volterra, (0, 30), [3, 1], t_eval=t_future, rtol=1e-6, atol=1e-9)

_, ax = plt.subplots(figsize=(8, 3), layout="constrained")
ax.plot(t, truth[0], color="0.75", linewidth=4, label="truth")
ax.plot(t_future, lstm.mean[0], label="LSTM")
ax.plot(t_future, linear.mean[0], label="autoregression")
ax.plot(t_future[::20], solution.y[0, ::20], "k.", label="filter")
ax.set(xlabel="t", ylabel="prey", ylim=(0, 4))
ax.legend(ncols=4, loc="upper left")

# %%
# All three give error bars, and the same diagnostics judge them.

results = {"LSTM": lstm, "autoregression": linear, "filter": solution}
_, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True, layout="constrained")
for ax, (name, result) in zip(axes, results.items()):
    diagnostics.plot(result, future, t=t_future, names=["prey", "predators"], ax=ax)
    ax.set_title(f"{name}\n{ax.get_title()}")
    ax.label_outer()
for ax in axes[:2]:
    ax.get_legend().remove()
plt.show()
