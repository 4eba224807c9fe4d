"""Print the figures of docs/evidence/fine-tuned.md, and draw its two pictures.

python analysis/fine_tuned_claims.py docs

It reads PACS_fine_tuned.csv, which export_runs.py writes, and PACS_landscape.csv, which `dbsharp landscape` writes.
"""

import sys
from pathlib import Path

import pandas as pd
from claims import MEASURE, against_iid, coverage, mean_interval, read, table, tau

from domainbed_sharp.bounds.concentration import clopper_pearson
from domainbed_sharp.hook.bound_rows import BOUNDS
from domainbed_sharp.results import landscape_figures, plotting

PLACE = ["trial_seed", "test_env"]
TARGETS = ["Art", "Cartoon", "Photo", "Sketch"]
OUT_SPLITS = [204, 234, 167, 392]  # pictures
COMBINED = ["ERM [ensemble]", "ERM [soup]"]
PUBLISHED = {"conv4": 81.33, "conv4+conv5": 83.19, "conv5": 85.15}  # Huang et al., Table A1
RSC_LABELS = {
    "conv4": "ConvRSC [rsc_layers=conv4]",
    "conv4+conv5": 'ConvRSC [rsc_layers="conv4+conv5"]',
    "conv5": "ConvRSC [rsc_layers=conv5]",
}


def summary(values, digits=1):
    """The t interval over the trials, of a value for each trial and target."""
    return mean_interval(values.groupby("trial_seed").mean(), digits)


def by_place(runs, column="accuracy", scale=100):
    return scale * runs.set_index(PLACE)[column]


def default(algorithm, column="iid_accuracy", scale=100):
    """A value for each trial and target, under the default hyper-parameters."""
    return by_place(every[(every["algorithm"] == algorithm) & (every["hparams_seed"] == 0)], column, scale)


def chosen(runs, column, how):
    """The last step's accuracy of the run with the highest or lowest `column`, in each trial and target."""
    return by_place(runs.loc[runs.groupby(PLACE)[column].agg(how)])


def cells(accuracy):
    return [f"{each:.1f}" for each in [*accuracy.groupby("test_env").mean(), accuracy.mean()]]


def against_erm(algorithms):
    erm, erm_sharpness = default("ERM"), default("ERM", MEASURE, 1)
    rows = [["ERM", *cells(erm), "", f"{erm_sharpness.mean():,.0f}", ""]]
    for name in algorithms:
        accuracy, sharpness = default(name), default(name, MEASURE, 1).dropna()
        flatness = [f"{sharpness.mean():,.0f}", summary(sharpness - erm_sharpness, 0)] if len(sharpness) else ["", ""]
        rows.append([name, *cells(accuracy), summary(accuracy - erm), *flatness])
    table(["Algorithm", *TARGETS, "Avg", "Minus ERM's", "Sharpness", "Minus ERM's"], rows)


def figure6():
    print("τ within ERM:", tau(trained[trained["algorithm"] == "ERM"]))
    print("τ within each algorithm:", tau(trained))
    print("τ across algorithms:", tau(trained, "pooled"))
    print("And given validation accuracy:", tau(trained, "pooled", "partial_"))
    print("Median training loss:", f"{trained['loss'].median():.2f}")
    print("Regret of `flat` over `iid`:", against_iid(trained, "flat"))
    flattest, best = chosen(trained, MEASURE, "idxmin"), chosen(trained, "val_accuracy", "idxmax")
    print("The flattest run minus the best on validation:", summary(flattest - best))


def table_a1():
    stages = {stage: default(label, "accuracy") for stage, label in RSC_LABELS.items()}
    rows = [
        [f"`{stage}`", *cells(accuracy), summary(accuracy - default("ERM", "accuracy")), PUBLISHED[stage]]
        for stage, accuracy in stages.items()
    ]
    table(["`rsc_layers`", *TARGETS, "Avg", "Minus ERM's", "Published"], rows)
    for other in ("conv4", "conv4+conv5"):
        print(f"conv5 minus {other}:", summary(stages["conv5"] - stages[other]))
        print("And under `iid`:", summary(default(RSC_LABELS["conv5"]) - default(RSC_LABELS[other])))


def bounds():
    rows = [[f"`{bound}`", BOUNDS[bound].kind.status, *coverage(every, bound)] for bound in BOUNDS]
    table(["Bound", "Status", "At or above the error", "Mean slack"], rows)
    for bound in ("disagreement", "worst_source", "atc"):
        slack = (every[bound] + every["accuracy"] - 1).groupby(every["test_env"]).mean()
        print(f"Slack of `{bound}` over the targets:", mean_interval(slack))
    print("Runs in which `disagreement` is vacuous:", f"{(every['disagreement'] >= 1).sum()} of {len(every)}")
    print("`binomial` minus the error on its own sample:", f"{(every['binomial'] + every['accuracy'] - 1).mean():.3f}")
    size = every["test_env"].map(dict(enumerate(OUT_SPLITS)))
    right = (size * every["target_out_accuracy"]).round().astype(int)
    least = [1 - clopper_pearson(k, n, 0.05) for k, n in zip(right, size, strict=True)]
    print("Runs whose out-split puts the error above it:", f"{(every['binomial'] < least).sum()} of {len(every)}")


def scatter(path):
    looks, handles = plotting.looks(trained["family"]), {}
    figure, axes = plotting.panels(4, columns=4, height=1.6, width=7)
    for ax, title, (_, runs) in zip(axes, TARGETS, trained.groupby("test_env"), strict=True):
        for name, own in runs.groupby("family", sort=False):
            (handles[name],) = ax.plot(own[MEASURE], 100 * own["accuracy"], **looks[name] | {"linestyle": ""})
        ax.set(title=title)
    axes[0].set(ylabel="target accuracy (%)")
    figure.supxlabel("relative flatness (lower is flatter)", fontsize="medium")
    plotting.legend(figure, handles)
    figure.savefig(path, dpi=150)


def landscape(path):
    points = pd.read_csv(Path(__file__).with_name("PACS_landscape.csv"))
    losses = points.groupby(["role", "radius", "direction", "run"])["loss"].mean().unstack("run")
    for role in landscape_figures.ROLES:
        centre, edge = (losses.loc[role, radius] for radius in (0, points["radius"].max()))
        rise = edge - centre
        print(f"Loss on the {role}:", f"{centre['SWAD'].iloc[0]:.2f} against {centre['ERM'].iloc[0]:.2f}")
        print("SWAD's rise minus ERM's:", mean_interval(rise["SWAD"] - rise["ERM"]))
    plotting.save_as(landscape_figures.radius_figure(points), path)


every = read("PACS_fine_tuned")
every["family"] = every["algorithm"].str.split().str[0]
trained = every[~every["algorithm"].isin(COMBINED)]

against_erm(["SWAD", "SAM", "MIRO+SWAD", *COMBINED])
print("SAM minus ERM at the last step:", summary(default("SAM", "accuracy") - default("ERM", "accuracy")))
figure6()
table_a1()
print("MIRO+SWAD minus SWAD:", summary(default("MIRO+SWAD") - default("SWAD")))
bounds()
with plotting.styled():
    scatter(Path(sys.argv[1]) / "fine-tuned.png")
landscape(Path(sys.argv[1]) / "landscape.png")
