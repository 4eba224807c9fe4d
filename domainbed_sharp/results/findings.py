"""What the statistics say, in plain sentences."""

import math

import pandas as pd

from domainbed_sharp.results.comparison import pair_marks
from domainbed_sharp.results.correlation import MIN_DRAWS
from domainbed_sharp.results.document import Document, number
from domainbed_sharp.results.prediction import Prediction, tau_text


def comparison_findings(comparison: pd.DataFrame, document: Document) -> list[str]:
    sentences = []
    for (dataset, algorithm, baseline), rows in comparison.groupby(["dataset", "algorithm", "baseline"], sort=False):
        parts = [
            f"{row.metric} differs by {number(row.difference, row.metric == 'accuracy', signed=True)}"
            f"{' points' * (row.metric == 'accuracy')} ({row.verdict})"
            for row in rows.itertuples()
        ]
        trials = rows["trials"].max()
        sentences.append(
            f"{dataset}, {algorithm} against {baseline} over {trials} trial{'s' * int(trials > 1)}: {'; '.join(parts)}"
            f"{pair_marks(document, next(rows.itertuples()))}."
        )
    return sentences


def prediction_findings(prediction: Prediction) -> list[str]:
    table = prediction.correlations
    within = table[table["metric"].str.startswith("relative_flatness") & (table["scope"] == "within")]
    sentences = [f"{row['dataset']}: {_flatness(row)}" for row in within.to_dict("records")]
    if within.empty:
        sentences.append("There are too few runs of any one algorithm to say whether flatness predicts accuracy.")
    coverage = prediction.coverage
    for row in coverage[(coverage["reads"] != "target_labels") & (coverage["status"] == "conditional")].itertuples():
        sentences.append(
            f"{row.dataset}: without target labels, {row.metric} was at or above the target error in "
            f"{round(row.coverage * row.n)} of {row.n} runs, with a mean slack of {number(row.slack, True)} points."
        )
    return sentences


def _flatness(row: dict) -> str:
    figure = f"(τ = {tau_text(row)}, {row['n']} runs)"
    if math.isnan(row["low"]):
        return (
            f"too few runs to say whether flatness predicts accuracy {figure}; it takes {MIN_DRAWS} trials or draws "
            "of each algorithm on each test environment."
        )
    if row["low"] <= 0 <= row["high"]:
        return f"within an algorithm, flatness shows no clear link to target accuracy {figure}."
    same_side = row["partial_high"] < 0 if row["tau"] < 0 else row["partial_low"] > 0
    return (
        f"within an algorithm, flatter models are {'more' if row['tau'] < 0 else 'less'} accurate {figure}. "
        f"With source validation accuracy held fixed, {'the link remains' if same_side else 'no clear link remains'} "
        f"(τ = {tau_text(row, 'partial_')})."
    )
