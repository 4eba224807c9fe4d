"""The answer of `dbsharp correlate`: the measures as predictors, and the bounds against the error."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from domainbed_sharp.errors import UserError
from domainbed_sharp.records.warnings import WarningRecord
from domainbed_sharp.results.analysis.correlation import MIN_DRAWS, MIN_RUNS, correlations, flag_warnings, one_per_run
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.tables.document import Document, Table, number


@dataclass(frozen=True)
class Prediction:
    correlations: pd.DataFrame
    coverage: pd.DataFrame
    warnings: list[WarningRecord]
    step: str

    def records(self, document: Document) -> list[dict[str, Any]]:
        rows = [*self.correlations.to_dict("records"), *self.coverage.assign(scope="coverage").to_dict("records")]
        return [row | {"warnings": document.kinds(row["dataset"], None)} for row in rows]


def predict(results: Results, wanted: list[str] | None, step: str) -> Prediction:
    metrics = [name for name in results.metrics(wanted) if name not in ("accuracy", "regret", "worst_accuracy")]
    if not metrics:
        raise UserError("These runs have no measures or bounds to correlate. Add them with `dbsharp measure`.")
    # Such a bound exceeds the error that it was computed from by construction.
    peeking = set(results.bounds.loc[results.bounds["reads"] == "target_labels", "bound"])
    ranked = [
        name for name in metrics if name not in peeking and not name.startswith(("top_class_share", "agreement_r2"))
    ]
    runs = one_per_run(results.checkpoints, step)
    coverage = bound_coverage(runs[runs["flag"] == ""], results.bounds[results.bounds["bound"].isin(metrics)])
    return Prediction(correlations(runs, ranked), coverage, flag_warnings(runs), step)


def bound_coverage(runs: pd.DataFrame, bounds: pd.DataFrame) -> pd.DataFrame:
    """How often each bound is at or above the target error, and by how much on average.

    A bound that read the labels of the target's in-split is checked on its out-split.
    """
    keys = ["run", "step", "test_env"]
    joined = runs[[*keys, "dataset", "accuracy", "target_out_accuracy"]].merge(bounds.dropna(subset="value"), on=keys)
    error = 1 - joined["accuracy"].where(joined["reads"] != "target_labels", joined["target_out_accuracy"])
    joined = joined.assign(metric=joined["bound"], slack=joined["value"] - error, covered=joined["value"] >= error)
    groups = joined.groupby(["dataset", "metric", "status", "reads"], sort=False)
    return groups.agg(n=("slack", "size"), coverage=("covered", "mean"), slack=("slack", "mean")).reset_index()


def tau_text(row: Any, prefix: str = "") -> str:
    if row is None or math.isnan(row[f"{prefix}tau"]):
        return "-"
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    return f"{row[f'{prefix}tau']:+.2f}" + ("" if math.isnan(low) else f" [{low:+.2f}, {high:+.2f}]")


def prediction_tables(prediction: Prediction, detailed: list[str], warnings: list[WarningRecord]) -> Document:
    """`detailed` are the metrics that also get a row for each algorithm and test environment."""
    document = Document(warnings=warnings)
    for dataset, part in prediction.correlations.groupby("dataset", sort=False):
        found = {(row["metric"], row["scope"]): row for row in part.to_dict("records")}
        columns = ["Metric", "Within", "Within, given validation", "Pooled"]
        grid = bool((part["scope"] == "granulated").any())
        rows = []
        for metric in part["metric"].unique():
            within, pooled, granulated = (found.get((metric, scope)) for scope in ("within", "pooled", "granulated"))
            cells = [tau_text(within), tau_text(within, "partial_"), tau_text(pooled), *[tau_text(granulated)] * grid]
            rows.append([metric, *cells, str((within or pooled or granulated or {})["n"])])
        title = (
            f"{dataset}: Kendall's τ with target accuracy, at the {prediction.step} step{document.marks(dataset, None)}"
        )
        document.tables.append(Table(title, [*columns, *["Granulated"] * grid, "n"], [("", rows)]))
        groups = part[(part["scope"] == "group") & part["metric"].isin(detailed)]
        sections = [
            (str(metric), [_group_row(row) for row in own.to_dict("records")])
            for metric, own in groups.groupby("metric", sort=False)
        ]
        if sections:
            columns = ["Algorithm", "Test environment", "τ", "Given validation", "n"]
            document.tables.append(Table(f"{dataset}: each algorithm and test environment", columns, sections))
    for dataset, part in prediction.coverage.groupby("dataset", sort=False):
        rows = [
            [row.metric, row.status, row.reads, number(row.coverage, True), number(row.slack, True), str(row.n)]
            for row in part.itertuples()
        ]
        columns = ["Bound", "Status", "Reads", "Covers (%)", "Mean slack (points)", "n"]
        document.tables.append(Table(f"{dataset}: bounds against the target error", columns, [("", rows)]))
    document.notes = _notes(prediction)
    return document


def _group_row(row: dict[str, Any]) -> list[str]:
    return [row["algorithm"], row["test_env"], tau_text(row), tau_text(row, "partial_"), str(row["n"])]


def _notes(prediction: Prediction) -> list[str]:
    notes = [
        "Each trained run counts once, and ensembles and soups not at all. A negative τ means that a lower value "
        "goes with a higher target accuracy.",
        "Within is the mean τ inside each algorithm and test environment, an algorithm's --hparams settings taken "
        "together. Given validation holds source validation accuracy fixed. Pooled mixes the algorithms, and so "
        "mostly measures which algorithm it is.",
        f"A τ needs {MIN_RUNS} runs in a group. Its 95% bootstrap interval resamples draws of seed and "
        f"hyper-parameters, and needs {MIN_DRAWS} of them for each algorithm and test environment in it.",
    ]
    if prediction.correlations.query("scope == 'within'")["low"].isna().any():
        notes.insert(0, "A τ without an interval rests on too few runs to show a link, however large it is.")
    if (prediction.coverage["reads"] == "target_labels").any():
        notes.append(
            "A bound that reads target labels is not ranked, and is checked on the target's out-split. That error is "
            "itself a small sample, so a sound certificate can fall below it more often than delta."
        )
    return notes
