"""Where the selected models go wrong: by class, by pair of classes and by confidence."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.reading.class_counts import read_confusion, read_totals

KEYS = ["algorithm", "trial_seed", "test_env"]


def _places(chosen: pd.DataFrame) -> list[tuple[tuple, tuple[str, int, int]]]:
    return [
        ((row.algorithm, row.trial_seed, row.test_env), (row.run, row.step, row.test_env))
        for row in chosen.itertuples()
    ]


def class_totals(chosen: pd.DataFrame) -> pd.DataFrame:
    """A row for each selected model and class. A row of the tables with a model that lacks them is left out whole."""
    found = [(key, read_totals(*place)) for key, place in _places(chosen)]
    lacking = {key[0] for key, totals in found if totals is None}
    rows = [
        (*key, label, n, right, sum(totals.n))
        for key, totals in found
        if totals and key[0] not in lacking
        for label, (n, right) in enumerate(zip(totals.n, totals.right, strict=True))
    ]
    return pd.DataFrame(rows, columns=[*KEYS, "class", "n", "right", "whole"])


def by_class(totals: pd.DataFrame) -> pd.DataFrame:
    """Accuracy, with classes for rows and algorithms for columns. Each target that has a class weighs the same."""
    present = totals[totals["n"] > 0]
    means = (
        (present["right"] / present["n"]).groupby([present[key] for key in ("class", "algorithm", "test_env")]).mean()
    )
    return means.groupby(["class", "algorithm"]).mean().unstack().reindex(columns=totals["algorithm"].unique())


def shares_of_difference(totals: pd.DataFrame, label: str, baseline: str) -> pd.Series:
    """Each class's part of the difference in accuracy. The parts add up to that over the shared trials and targets."""
    shares = totals.assign(share=totals["right"] / totals["whole"]).set_index([*KEYS, "class"])["share"]
    if not {label, baseline} <= {*totals["algorithm"]}:
        return pd.Series(dtype=float)
    return (shares[label] - shares[baseline]).dropna().groupby("class").mean()


def confusion(chosen: pd.DataFrame) -> pd.DataFrame:
    """Counts by true class (rows) and predicted class, summed over the models."""
    counts: dict[tuple[int, int], int] = defaultdict(int)
    for _, place in _places(chosen):
        if not (rows := read_confusion(*place)):
            raise _lacking(place, "Try --selection last, since only some steps keep them.")
        for row in rows:
            for predicted, count in zip(row.predicted, row.counts, strict=True):
                counts[row.label, predicted] += count
    classes = sorted({label for pair in counts for label in pair})
    return pd.Series(counts).unstack(fill_value=0).reindex(index=classes, columns=classes, fill_value=0)


def reliability(chosen: pd.DataFrame) -> pd.DataFrame:
    """For each bin of confidence that is not empty, its examples, mean confidence and accuracy, over the models."""
    sums: Any = 0
    for _, place in _places(chosen):
        if not (totals := read_totals(*place)):
            raise _lacking(place, "Try --selection last.")
        sums = sums + np.array([totals.bin_n, totals.bin_confidence, totals.bin_right])
    n, confidence, right = sums[:, sums[0] > 0]
    return pd.DataFrame({"n": n, "confidence": confidence / n, "accuracy": right / n})


def _lacking(place: tuple[str, int, int], hint: str) -> UserError:
    return UserError(
        f"{place[0]} has no counts by class at step {place[1]}. {hint} `dbsharp measure` adds them to older runs."
    )
