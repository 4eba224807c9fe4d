"""The cells of the tables: a mean over trials for each rule, dataset, algorithm, environment and metric."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from domainbed_sharp.results.analysis.declarations import how_measured
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.analysis.selection import ends
from domainbed_sharp.results.grouping.comparability import Facts, differences
from domainbed_sharp.results.grouping.labels import AVERAGE
from domainbed_sharp.results.reading.metrics import LOGGED
from domainbed_sharp.results.tables.document import Document

OVER_TARGETS = "worst_accuracy is one figure for all the targets, and stands under Avg."


@dataclass(frozen=True)
class Cell:
    trials: dict[int, float] = field(default_factory=dict)
    mean: float | None = None
    n: int = 0
    note: str | None = None  # why the cell is empty
    status: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    flags: frozenset[str] = frozenset()
    measured: Facts = field(default_factory=dict)  # how

    @property
    def stderr(self) -> float | None:
        """DomainBed's: the population standard deviation over √n."""
        values = list(self.trials.values())
        return float(np.std(values) / math.sqrt(len(values))) if len(values) > 1 else None

    @property
    def vacuous(self) -> bool:
        return bool(self.status - {"estimate"}) and self.mean is not None and self.mean >= 1


class _Metric(NamedTuple):
    name: str
    at_last: set[str]  # the runs that have it at their last step


# By (dataset, algorithm, metric): a cell for each environment, then their average.
Rows = dict[tuple[str, str, str], list[Cell]]


def summarise(results: Results, rule: str, metrics: list[str]) -> Rows:
    """Empty if the rule can choose nothing at all."""
    frame = results.checkpoints
    chosen: dict[tuple, list[dict[str, Any]]] = defaultdict(list)
    for row in results.selected(rule).sort_values("trial_seed").to_dict("records"):
        chosen[row["dataset"], row["algorithm"], row["test_env"]].append(row)
    if not chosen:
        return {}
    runs = {row["run"] for rows in chosen.values() for row in rows}
    bounds = results.bounds[results.bounds["run"].isin(runs) & results.bounds["bound"].isin(metrics)].to_dict("records")
    details = {(b["run"], b["step"], b["test_env"], b["bound"]): b for b in bounds}
    last = frame[frame["last"]].loc[lambda rows: rows["run"].isin(runs)]
    about = [_Metric(name, set(last.loc[last[name].notna(), "run"] if name in last else ())) for name in metrics]

    rows: Rows = {}
    nothing = Cell(note=f"`{rule}` needs {results.needs(rule)}.")
    labels = ends(frame)[["dataset", "algorithm", "source_env"]].drop_duplicates()
    for dataset, algorithm, source in labels.itertuples(index=False):
        for metric in about:
            own = {
                env: _cell(picked, metric, details) if (picked := chosen.get((dataset, algorithm, env))) else nothing
                for env in results.targets[dataset]
            }
            targets = [cell for env, cell in own.items() if env != source]
            cells = [Cell(note="This environment is the source.") if e == source else c for e, c in own.items()]
            cells = [Cell(note=OVER_TARGETS)] * len(cells) if metric.name == "worst_accuracy" else cells
            rows[dataset, algorithm, metric.name] = [*cells, average(targets, "environment")]
    return rows


def _cell(rows: list[dict[str, Any]], metric: _Metric, details: dict) -> Cell:
    bounds = [details.get((row["run"], row["step"], row["test_env"], metric.name), {}) for row in rows]
    # All trials or none: those that happen to have a value are no fair sample.
    for row, bound in zip(rows, bounds, strict=True):
        if math.isnan(row[metric.name]):
            return Cell(note=bound.get("reason") or _why_missing(row, metric))
    measured = [how_measured(text, metric.name) for text in {row["quantities"]: None for row in rows}]
    if unlike := _unlike(measured):
        return unlike
    trials = {row["trial_seed"]: row[metric.name] for row in rows}
    status, reads, flags = (
        frozenset(bound[key] for bound in bounds if bound.get(key)) for key in ("status", "reads", "flag")
    )
    return Cell(trials, float(np.mean(list(trials.values()))), len(trials), None, status, reads, flags, measured[0])


def _unlike(measured: list[Facts]) -> Cell | None:
    names = " and ".join(each.name for each in differences(measured))
    return Cell(note=f"Its runs differ in {names}. Run `dbsharp measure` with one setting.") if names else None


def _why_missing(row: dict[str, Any], metric: _Metric) -> str:
    if row["members"] and metric.name == "regret":
        return "An ensemble or a soup is one model, so nothing is selected."
    if metric.name == "worst_accuracy":
        return "The worst accuracy needs every target in each trial."
    if metric.name.startswith(LOGGED) or metric.name == "train_time":
        return "A selected run did not log this value."
    if metric.name == "agreement_r2":
        return "There is no line, and `agreement` says why."
    if not row["finished"] and row["run"] not in metric.at_last and not isinstance(row["reason"], str):
        return "A selected run was cut or is unfinished, so it has no bounds and no costly measures."
    if isinstance(row["reason"], str):
        return row["reason"]
    if row["run"] in metric.at_last:
        return "The selected step was not measured. `--selection last` shows the last step."
    return "A selected run lacks this metric. `dbsharp measure` adds it at the last step, or else its --overwrite."


def average(cells: list[Cell], of: str) -> Cell:
    """The mean of the cells. It has a ± only where they share their trials, each of which is averaged first."""
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < len(cells):
        notes = {cell.note for cell in cells}
        return Cell(note=notes.pop() if len(notes) == 1 else f"An average needs every {of}.")
    if unlike := _unlike([cell.measured for cell in cells]):
        return unlike
    status, reads, flags = (
        frozenset().union(*(getattr(cell, key) for cell in cells)) for key in ("status", "reads", "flags")
    )
    result = Cell(
        {}, sum(means) / len(means), min(cell.n for cell in cells), None, status, reads, flags, cells[0].measured
    )
    if any(cell.trials.keys() != cells[0].trials.keys() for cell in cells):
        return result
    return replace(result, trials={t: float(np.mean([cell.trials[t] for cell in cells])) for t in cells[0].trials})


def across_datasets(results: Results, rows: Rows) -> Rows:
    """By ("Avg", algorithm, metric): each dataset's average, then theirs."""
    absent = [Cell(note="The algorithm was not run on this dataset with these settings.")]
    across: Rows = {}
    for _, algorithm, metric in rows:
        cells = [rows.get((dataset, algorithm, metric), absent)[-1] for dataset in results.environments]
        across[AVERAGE, algorithm, metric] = [*cells, average(cells, "dataset")]
    return across


def specific(name: str) -> str | None:
    """An average stands for any dataset or environment."""
    return None if name == AVERAGE else name


class View(NamedTuple):
    """What one set of tables shows."""

    rule: str
    trial: int | None = None


def summaries_of(
    results: Results, rules: Iterable[str], metrics: list[str], by_trial: bool = False
) -> dict[View, Rows]:
    parts: dict[Any, Results] = {t: results.of_trial(t) for t in results.trials} if by_trial else {None: results}
    return {View(rule, trial): summarise(part, rule, metrics) for rule in rules for trial, part in parts.items()}


def tidy(results: Results, summaries: dict[View, Rows], document: Document) -> list[dict[str, Any]]:
    """A record for each cell that has a value."""
    records = []
    for (rule, trial), rows in summaries.items():
        named = [
            (key, zip([*results.environments[key[0]], AVERAGE], cells, strict=True)) for key, cells in rows.items()
        ]
        if len(results.environments) > 1:
            across = across_datasets(results, rows)
            named += [(key, zip([AVERAGE], cells[-1:], strict=True)) for key, cells in across.items()]
        for (dataset, algorithm, metric), cells in named:
            where: dict[str, Any] = {"selection": rule, "dataset": dataset, "algorithm": algorithm}
            where |= {} if trial is None else {"trial": trial}
            records += [
                where
                | {"test_env": env, "metric": metric, "mean": cell.mean, "stderr": cell.stderr, "n": cell.n}
                | {"status": " ".join(sorted(cell.status)) or None, "reads": " ".join(sorted(cell.reads)) or None}
                | {"vacuous": cell.vacuous if cell.status else None}
                | {"warnings": document.kinds(specific(dataset), algorithm, specific(env))}
                | {"flag": " ".join(sorted(cell.flags)) or None}
                | {"split": results.quantity(metric).split}
                for env, cell in cells
                if cell.mean is not None
            ]
    return records
