"""Print the tables of docs/evidence/table.md and of the README, and draw their figure.

python analysis/main_table.py docs/evidence/table.png

It reads the CSVs in table/, which export_runs.py writes, and answers what questions.py asks.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import questions
from claims import coverage, interval, read, table

from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.results import plots
from domainbed_sharp.results.figures import plotting

FILES = {"RotatedMNIST": "RotatedMNIST", "ColoredMNIST": "ColoredMNIST", "PACS": "PACS", "Office-31": "Office31"}
ORDER = ["ERM", "IRM", "GroupDRO", "CORAL", "DANN", "Mixup", "RSC", "SAM", "SAGM", "DISAM", "FAM", "SWAD"]
TERMS = dict(zip(["Source loss", "Shift", "Robustness"], questions.TERMS, strict=True))


def selected(runs):
    """With the values of the checkpoints that `iid` chooses, under their plain names."""
    return runs.assign(**{name.removeprefix("iid_"): runs[name] for name in runs if name.startswith("iid_")})


def ratio(mean, low, high):
    return f"{mean:.2f} [{low:.2f}, {high:.2f}]"


def algorithms(runs):
    return [name for name in ORDER if (runs["algorithm"] == name).any()]


def overview(runs):
    means = 100 * runs.groupby(["algorithm", "dataset"])[["accuracy", "robust_tight", *TERMS.values()]].mean()
    for name in algorithms(runs):
        own = means.loc[name].reindex(DATASETS)
        ratios = [questions.sharpness_ratio(runs, name, measure)[0] for measure in questions.SHARPNESS[:2]]
        averages = own.mean(skipna=False)
        cells = [f"{each:.1f}" for each in [*own["accuracy"], averages["accuracy"]]]
        cells += [f"{each:.2f}" if own.notna().all(axis=None) else "nan" for each in ratios]
        cells += [f"{averages[metric]:.1f}" for metric in ("robust_tight", TERMS["Shift"], TERMS["Robustness"])]
        yield [name, *(cell.replace("nan", "–").replace("-", "−") for cell in cells)]


def clear(runs, statistic, null, side, shown):
    """The algorithms whose interval lies wholly on one side of `null`."""
    found = {name: statistic(runs, name) for name in algorithms(runs)[1:]}
    names = [name for name, (_, *ends) in found.items() if all(side * (end - null) > 0 for end in ends)]
    return "; ".join(f"{name} {shown(*found[name])}" for name in names) or "none"


def gains():
    statistic, shown = partial(questions.change, name="accuracy"), partial(interval, digits=1)
    rows = [[name, *(clear(own, statistic, 0, side, shown) for side in (1, -1))] for name, own in DATASETS.items()]
    table(["Dataset", "More accurate than ERM", "Less accurate"], rows)


def flatness():
    rows = [
        [name, *(ratio(*questions.sharpness_ratio(RUNS, name, measure)) for measure in questions.SHARPNESS)]
        for name in algorithms(RUNS)[1:]
    ]
    table(["Algorithm", "On the sources", "On the target", "Calibrated, sources", "Calibrated, target"], rows)
    rows = []
    for name, own in DATASETS.items():
        statistics = (partial(questions.sharpness_ratio, measure=each) for each in questions.SHARPNESS[::2])
        rows.append([name, *(clear(own, each, 1, -1, lambda mean, *_: f"{mean:.2f}") for each in statistics)])
    table(["Dataset", "Flatter than ERM on the sources", "Calibrated"], rows)


def ladder():
    rungs = selected(read("table/ladder"))
    rows = []
    for name, own in rungs.groupby("dataset"):
        main = RUNS[(RUNS["dataset"] == name) & RUNS["test_env"].isin(own["test_env"])]
        own = pd.concat([own, main[main["algorithm"].isin(["ERM", "SAM"])]], ignore_index=True)
        radii = own.dropna(subset="hparam_sam_rho").groupby("hparam_sam_rho")["algorithm"].first()
        for measure in ("adaptive_trace", "fisher_trace", "relative_flatness"):
            cells = [ratio(*questions.sharpness_ratio(own, label, measure)) for label in radii]
            rows.append([f"{name}, {own['test_env_name'].iloc[0]}", f"`{measure}`", *cells])
    table(["Target", "Measure", *(f"ρ = {radius:g}" for radius in radii.index)], rows)


def predictions(against, measures):
    ways = {
        "Across algorithms": questions.across_algorithms,
        "Beyond the free measures": questions.beyond_the_free_measures,
        "Within algorithms": questions.within_algorithms,
    }
    rows = [
        [
            way,
            f"`{measure}`",
            *(interval(*np.clip(statistic(own, measure, against), -1, 1)) for own in DATASETS.values()),
        ]
        for way, statistic in ways.items()
        for measure in measures
    ]
    table(["Correlation", "Measure", *DATASETS], rows)


def terms():
    parts = DATASETS | {"ColoredMNIST's reversed domain": DATASETS["ColoredMNIST"].query("test_env == 2")}
    rows = [[name, *(interval(*questions.term(own, t), 1) for t in TERMS.values())] for name, own in parts.items()]
    table(["ERM on", *TERMS], rows)
    statistics = [partial(questions.change, name=each) for each in TERMS.values()]
    rows = [
        [name, *(clear(own, each, 0, -1, partial(interval, digits=1)) for each in statistics)]
        for name, own in DATASETS.items()
    ]
    table(["Dataset", *(f"Lower {title.lower()}" for title in TERMS)], rows)


def bounds():
    names = [name for name in BOUNDS if BOUNDS[name].kind.status != "certificate"]
    rows = [[f"`{name}`", *(", ".join(coverage(own, name)) for own in LAST.values())] for name in names]
    table(["Bound", *LAST], rows)


@plotting.styled()
def figure(path):
    whole, axes = plotting.panels(len(DATASETS), 4, 2.1, 2.2 * len(DATASETS))
    for ax, name in zip(axes, DATASETS, strict=True):
        own = RUNS.query("dataset == @name")
        plots.scatter(own, ax, selection="last", averaged=True, algorithms=algorithms(own))
        ax.set(title=f"{name}, {ax.get_title()}", xlabel="", ylabel="")
    whole.supxlabel("sharpness on held-out source examples (lower is flatter)", fontsize=8)
    whole.supylabel("target accuracy (%)", fontsize=8)
    plotting.legend(whole)
    whole.savefig(path, dpi=170)


LAST = {name: read(f"table/{file}").assign(dataset=name) for name, file in FILES.items()}
DATASETS = {name: selected(own) for name, own in LAST.items()}
RUNS = pd.concat(DATASETS.values(), ignore_index=True)
RUNS.attrs["names"] = ORDER  # so that each algorithm has one look in all the panels

sharp = ["Sharpness on sources", "Sharpness on target"]
table(["Algorithm", *DATASETS, "Avg", *sharp, "Bound", "Shift", "Robustness"], list(overview(RUNS)))
gains()
flatness()
ladder()
predictions("accuracy", questions.PREDICTORS)
terms()
predictions(TERMS["Robustness"], ["adaptive_trace", "kappa"])
bounds()
for name, own in DATASETS.items():
    swad, near = own.query("algorithm == 'SWAD'").reindex(columns=["no_valley"]), own[own["near_chance"]]
    print(f"{name}, SWAD without a valley:", f"{swad.count().sum()} of {len(swad)}")
    print(f"{name}, the head's share in ERM:", f"{own.loc[own['algorithm'] == 'ERM', 'head_share'].mean():.0%}")
    print(f"{name}, selected at the first step:", f"{(own['step'] == 0).sum()} of {len(own)}")
    print(f"{name}, near chance:", near.groupby("algorithm").size().to_dict())
figure(sys.argv[1])
