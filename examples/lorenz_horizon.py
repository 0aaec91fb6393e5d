"""
When a Lorenz forecast stops meaning anything
=============================================

A chaotic system doubles every error again and again, so each solve is wrong after some time, and
reports success all the same. The std tells that time from the one solve.
"""

# %%
# Once the forecast is lost, the band covers the attractor.

import matplotlib.pyplot as plt
import numpy as np

import probode


def lorenz(t, state):
    x, y, z = state
    return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]


def solve(tolerance, method="auto"):
    return probode.solve_ivp(lorenz, (0, 30), [1.0, 1.0, 20.0], method, rtol=tolerance, atol=tolerance)


t = np.linspace(0, 30, 3001)
truth = solve(3e-14, "DOP853").sol(t)[0]

figure, ax = plt.subplots(figsize=(9, 3.4), layout="constrained")
ax.plot(t, truth, "k", linewidth=0.7, label="reference")
solve(1e-5).plot(0, names="x at tolerance 1e-5", ax=ax).set_ylabel("x")

# %%
# The horizon
# -----------
# Call a forecast lost when x is off by 1. Tighter tolerances buy time only in proportion to their digits.

figure, ax = plt.subplots(figsize=(9, 3.8), layout="constrained")
for tolerance in (1e-3, 1e-5, 1e-7, 1e-9):
    at = solve(tolerance)(t)
    error, std = abs(at.mean[0] - truth), at.std[0]
    (line,) = ax.semilogy(t[1:], std[1:], label=f"tolerance {tolerance:.0e}")
    ax.semilogy(t[1:], error[1:], color=line.get_color(), linewidth=0.6, alpha=0.5)
    claimed, real = (t[values > 1].min(initial=np.inf) for values in (std, error))
    print(f"tolerance {tolerance:.0e}: the std passes 1 at t = {claimed:4.1f}, the error at t = {real:4.1f}")
ax.axhline(1, color="k", linestyle=":", linewidth=0.8, label="lost")
ax.set(xlabel="t", ylim=(1e-12, 100), title="The std of x (thick) and its real error (thin)")
ax.legend(fontsize="small")
plt.show()
