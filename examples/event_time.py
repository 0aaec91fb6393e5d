"""
The uncertain time of an event
==============================

When does a chemical mixture ignite? The flame model y' = y² - y³ smoulders for long and then flares, so
a small error in y is a large one in time. ``t_events_std`` says how large.
"""

import matplotlib.pyplot as plt
import numpy as np

import probode


def flame(t, y):
    return y**2 - y**3


def ignition(t, y):
    return y[0] - 0.5


start = 0.01
exact = 1 / start - 2 + np.log(1 / start - 1)  # by separating the variables

for rtol in (1e-2, 1e-4, 1e-6, 1e-8):
    sol = probode.solve_ivp(flame, (0, 120), [start], events=ignition, rtol=rtol, atol=rtol * start)
    time, std = sol.t_events[0][0], sol.t_events_std[0][0]
    print(f"rtol {rtol:.0e}: t = {time:.9f} ± {std:.1e}, real error {abs(time - exact):.1e}")

# %%
# Sample paths answer the same question, and any other that needs a whole path.

sol = probode.solve_ivp(flame, (0, 120), [start], events=ignition, rtol=1e-2, atol=1e-4)
time, std = sol.t_events[0][0], sol.t_events_std[0][0]
t = time + std * np.linspace(-5, 5, 101)
paths = sol.sample(2000, t, rng=0)[:, 0]
crossings = [np.interp(0.5, path, t) for path in paths]

figure, (whole, near) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
sol.plot(ax=whole).plot(time, 0.5, "ko")
whole.annotate("ignition", (time, 0.5), (-12, 0), textcoords="offset points", ha="right", va="center")
near.hist(crossings, bins=40, density=True, alpha=0.4, label="where 2,000 samples cross")
density = np.exp(-(((t - time) / std) ** 2) / 2) / (std * np.sqrt(2 * np.pi))
near.plot(t, density, color="C0", label="t_events ± t_events_std")
near.axvline(exact, color="k", linestyle="--", label="exact time")
near.set(xlabel="time of ignition", ylabel="density", ylim=(0, 1.45 * density.max()))
near.locator_params(axis="x", nbins=5)
near.ticklabel_format(axis="x", useOffset=False)
near.legend(fontsize="small", loc="upper right")
plt.show()
