"""
Quickstart
==========

Predators and prey, solved with SciPy's call. The result also says how wrong it is.
"""

import matplotlib.pyplot as plt

import probode


def lotka_volterra(t, y):
    prey, predators = y
    return [(1.5 - predators) * prey, (prey - 3) * predators]


sol = probode.solve_ivp(lotka_volterra, (0, 10), [1.0, 1.0])
print(sol)

# %%
# The bands are magnified so that they show. A far tighter solve gives the real error to compare them with.

reference = probode.solve_ivp(lotka_volterra, (0, 10), [1.0, 1.0], "DOP853", rtol=1e-12, atol=1e-12)
print("real error of the last y:", abs(sol.y[:, -1] - reference.y[:, -1]))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
sol.plot(names=["prey", "predators"], ax=left).set(title="The solution and its error bars", ylim=(-1, 10))
probode.plot.error(sol, reference, components=0, ax=right)
right.set(title="The prey's bars and real error", ylim=(1e-8, None))
figure.savefig("quickstart.png")
print("saved quickstart.png")
