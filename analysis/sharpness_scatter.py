"""Plot each run's sharpness against its target accuracy.

python analysis/sharpness_scatter.py SWEEP FIGURE.pdf
"""

import sys

from matplotlib.figure import Figure

from domainbed_sharp import load_results

sweep, output = sys.argv[1:]
runs = load_results(sweep).query("last and n_test_envs == 1")
figure = Figure((3.3, 2.6), layout="constrained")
ax = figure.subplots()
for algorithm, own in runs.groupby("algorithm", sort=False):
    # Environments differ in difficulty, so accuracy is taken relative to each one's mean.
    centred = own["accuracy"] - runs.groupby(["dataset", "test_env"])["accuracy"].transform("mean")[own.index]
    ax.scatter(own["relative_flatness"], 100 * centred, s=10, label=algorithm)
ax.set(xscale="log", xlabel="relative flatness", ylabel="accuracy − environment's mean")
ax.legend(fontsize=7)
figure.savefig(output)
