"""Coverage and slack of `disagreement`, and the errors of the estimates, on the pairs that shifts.py saved.

python benchmarks/label_free.py OUT/report benchmarks/label_free.csv    # measure, then print the tables
python benchmarks/label_free.py benchmarks/label_free.csv               # only print them
"""

import sys
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from linear_critic import linear_bound
from threadpoolctl import threadpool_limits

from domainbed_sharp import bounds
from domainbed_sharp.results.analysis.agreement import TRUSTED_R2, fitted_line

BANDS = {"2 to 3": 3, "7 to 10": 10, "100 to 300": 300}


def samples(path):
    found = defaultdict(SimpleNamespace)
    with np.load(path) as arrays:
        for key in arrays:
            setattr(found[key.split("/")[0]], key.split("/")[1], arrays[key])
    return found


def error(sample):
    return (sample.logits.argmax(1) != sample.labels).mean()


def rows_of(path):
    torch.set_num_threads(1)
    threadpool_limits(1)
    targets = samples(path)
    train, holdout, rows = targets.pop("train"), targets.pop("holdout"), []
    for shift, target in targets.items():
        arrays = train.logits, holdout.logits, holdout.labels, target.logits
        features = {"train_features": train.features, "holdout_features": holdout.features}
        bound = bounds.disagreement(*arrays, **features, target_features=target.features)
        task, network = path.stem.split(", ")
        rows.append(
            {"task": task, "network": network.split()[0], "shift": shift, "classes": train.logits.shape[1]}
            | {"source_error": error(holdout), "error": error(target), "disagreement": bound.value}
            | {"flagged": bool(bound.flag) or "dann" in network, "logits_only": bounds.disagreement(*arrays).value}
            | {"six_components": linear_bound(train, holdout, target, 6), "atc": bounds.atc(*arrays[1:]).value}
            | agreement(path, task, shift, holdout)
        )
    return rows


def agreement(path, task, shift, holdout):
    """The line is fitted on the further models that shifts.py trained on the same examples."""
    with np.load(path.parent / "sweeps" / f"{task}.npz") as sweep:
        line = fitted_line(sweep["holdout"], sweep[shift])
    return {"agreement": line.error(1 - error(holdout)), "r2": line.r2} if line else {}


def show(pairs):
    pairs["band"] = pd.cut(pairs["classes"], [0, *BANDS.values()], labels=list(BANDS))
    bands = [*pairs.groupby("band", observed=True), ("All", pairs)]
    print("| Classes | Critic | Covers | Mean slack | Slack at 95% |\n|---|---|---|---|---|")
    for band, own in bands:
        for name, critic in (
            ("disagreement", "Ours"),
            ("six_components", "Six components"),
            ("logits_only", "Ours, on logits"),
        ):
            slack = (own[name].clip(upper=1) - own["error"]).sort_values().to_numpy()
            # With the constant added, or taken away, that leaves it as many misses as 95% allows.
            level = (own[name].clip(upper=1) - slack[len(own) // 20]).clip(upper=1) - own["error"]
            print(
                f"| {band} | {critic} | {(slack >= 0).sum()} of {len(own)} | {slack.mean():.3f} | {level.mean():.3f} |"
            )
    print("\n| Classes | `atc` | `agreement` | Where its R² is trusted |\n|---|---|---|---|")
    for band, own in bands:
        parts = (own["atc"], own["agreement"].dropna(), own.loc[own["r2"] >= TRUSTED_R2, "agreement"])
        cells = [f"{(p - own['error']).abs().mean():.3f} ({len(p)} pairs)" if len(p) else "none" for p in parts]
        print(f"| {band} | {' | '.join(cells)} |")
    missed = pairs["disagreement"] < pairs["error"]
    flagged = pairs["flagged"]
    print(f"\nFlagged: {flagged.sum()} pairs, with {(missed & flagged).sum()} of the {missed.sum()} misses.")
    print(f"DANN: {(~missed)[pairs['network'] == 'dann'].sum()} of {(pairs['network'] == 'dann').sum()} are covered.")


if __name__ == "__main__":
    *folder, table = sys.argv[1:]
    if folder:
        with Pool() as pool:
            found = pool.map(rows_of, sorted(Path(*folder).glob("*.npz")), 1)
        pd.DataFrame([row for rows in found for row in rows]).to_csv(table, index=False, float_format="%.5f")
    show(pd.read_csv(table))
