"""Draw the figure in the README.

Usage: python examples/readme_figure.py docs/recovery.png
"""

import sys

import xarray as xr
from matplotlib import pyplot

import tevol

sequence_counts = [1000, 10_000, 100_000, 1_000_000]
results = []
for replica in range(5):
    cell = tevol.sample("MJ2", length=80, T_evol=30, N_seq=sequence_counts, replica=replica)
    results.append(tevol.analyze(cell, ["boltzmann", "neighbors", "pseudolikelihood"]).compute())
metrics = xr.concat([result[["error", "bound"]] for result in results], "replica")

pyplot.rcParams.update({"font.size": 12, "axes.spines.top": False, "axes.spines.right": False})
figure, (recovery_ax, trend_ax) = pyplot.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
figure.get_layout_engine().set(wspace=0.06)
figure.suptitle(r"The matrix MJ2, recovered from sequences of an 80-mer at $T_\mathrm{evol}$ = 30")

fit = results[0].sel(N_seq=100_000, estimator=["boltzmann", "pseudolikelihood"])
tevol.plot.recovery(fit, cell.epsilon_true, recovery_ax)
recovery_ax.set_title("Boltzmann inversion is biased", fontweight="bold", fontsize="medium")
recovery_ax.text(0.03, 0.93, "100,000 sequences", transform=recovery_ax.transAxes)

tevol.plot.trend(metrics.error, "N_seq", trend_ax, bound=metrics.bound)
trend_ax.set_title("The pseudolikelihood reaches the bound", fontweight="bold", fontsize="medium")
figure.savefig(sys.argv[1], dpi=130)
