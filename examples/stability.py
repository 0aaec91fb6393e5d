"""
Stability regions and contractivity
===================================

How large a step may be before a method makes a decaying solution grow, and what the linear theory
misses on a nonlinear problem.
"""

# %%
# Stability regions
# -----------------
# A method is stable on y' = λy where hλ lies in its shaded region. The EK0 filter's region shrinks as its
# order rises, while that of the explicit Runge-Kutta methods grows. EK1 is left out: it damps everywhere.

import matplotlib.pyplot as plt
import numpy as np

import probode
from probode.classical import as_tableau, monotonicity_counterexample, plot_stability_regions

filters = [probode.GPFilter(probode.priors.IntegratedWiener(order), "EK0") for order in (1, 3, 5)]
families = {"Explicit Runge-Kutta methods": ["Euler", "Heun", "RK4"], "The EK0 filter": filters}
_, axes = plt.subplots(1, 2, figsize=(9, 5.4), sharey=True, layout="constrained")
for ax, (title, methods) in zip(axes, families.items()):
    ax.set_prop_cycle(color=["#6baed6", "#2171b5", "#08306b"])  # one hue, since the regions overlap
    plot_stability_regions(*methods, real=(-4.8, 1), imag=(-3.2, 3.2), ax=ax).set_title(title)
    ax.label_outer()

# %%
# An A-stable method's region holds the whole left half-plane.

_, axes = plt.subplots(1, 3, figsize=(9, 3.3), sharey=True, layout="constrained")
for ax, name in zip(axes, ("BackwardEuler", "Trapezoidal", "RadauIIA2")):
    plot_stability_regions(name, real=(-6, 8), imag=(-6.4, 6.4), ax=ax).label_outer()

# %%
# A-stable is not contractive
# ---------------------------
# The field -y³ is monotone, so no two of its solutions ever move apart; y - y³ is not.


def cubic(t, y):
    return -(y**3)


print(monotonicity_counterexample(cubic, [-3], [3]))
print(monotonicity_counterexample(lambda t, y: y - y**3, [-3], [3]))

# %%
# An algebraically stable tableau inherits this at every step size. The trapezoidal rule has the same
# stability function as the implicit midpoint rule, yet it can push two solutions apart.

steps = np.geomspace(0.02, 100, 200)
figure, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
for name in ("Trapezoidal", "ImplicitMidpoint", "BackwardEuler", "RadauIIA"):
    ends = [
        [probode.solve_ivp(cubic, (0, h), [y0], name, step=h).y[0, -1] for h in steps] for y0 in (1.4, 1.5)
    ]
    label = f"{name}: {'' if as_tableau(name).is_algebraically_stable else 'not '}algebraically stable"
    ax.semilogx(steps, abs(np.subtract(*ends)) / 0.1, label=label)
ax.axhline(1, color="k", linewidth=0.8, linestyle=":")
ax.set(xlabel="step h", ylabel="distance after / before", title="One step of y' = -y³ from 1.4 and from 1.5")
ax.legend(fontsize="small")
plt.show()
