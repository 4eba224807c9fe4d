"""The cells of the tables: a mean over trials for each rule, dataset, algorithm, target and metric."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np

from domainbed_sharp.results.analysis.declarations import declared_in, how_measured
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.analysis.selection import single
from domainbed_sharp.results.grouping.comparability import Facts, differences
from domainbed_sharp.results.grouping.labels import AVERAGE
from domainbed_sharp.results.reading.metrics import LOGGED, PLACES, Address
from domainbed_sharp.results.tables.document import Document
from domainbed_sharp.store.files import Row

_ABOUT = ["run", "step", "dataset", "algorithm", "test_env", "test_env_name", "trial_seed", "quantities", "reason"]
_ABOUT += ["members", "finished", "near_chance", "diverged", "fixed_head", "unpaid"]
_UNPAID = "The bound does not allow for the choice among draws. `dbsharp measure --overwrite` may mend that."


@dataclass(frozen=True)
class Cell:
    """The value of one metric for one row, on a target or on average."""

    trials: dict[int, float] = field(default_factory=dict)
    mean: float | None = None
    counts: frozenset[int] = frozenset()  # of the trials, of each target that it spans
    note: str | None = None  # why the cell is empty
    status: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    flags: frozenset[str] = frozenset()
    measured: Facts = field(default_factory=dict)  # how
    unsound: bool = False  # whether a model that diverged or learnt nothing may make it look good
    fixed_head: bool = False  # whether it is a measure of a head that did not train

    @property
    def stderr(self) -> float | None:
        """DomainBed's: the population standard deviation over √n."""
        values = list(self.trials.values())
        return float(np.std(values) / math.sqrt(len(values))) if len(values) > 1 else None

    @property
    def vacuous(self) -> bool:
        return bool(self.status - {"estimate"}) and self.mean is not None and self.mean >= 1


class Summary:
    """What one rule chooses, over all the trials or in one."""

    def __init__(self, results: Results, rule: str, metrics: Sequence[str], trial: int | None = None) -> None:
        self.results, self.rule, self.metrics, self.trial = results, rule, metrics, trial
        chosen, runs = results.selected(rule), results.ends
        if trial is not None:
            chosen, runs = chosen[chosen["trial_seed"] == trial], runs[runs["trial_seed"] == trial]
        self.rows = dict.fromkeys(zip(runs["dataset"].tolist(), runs["algorithm"].tolist(), strict=True))
        self._chosen: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
        for row in (
            chosen.sort_values("trial_seed")
            .reindex(columns=list(dict.fromkeys([*_ABOUT, *metrics])))
            .to_dict("records")
        ):
            self._chosen[row["dataset"], row["algorithm"], row["test_env_name"]].append(row)
        bounds = results.bounds[results.bounds["run"].isin(chosen["run"])]
        bounds = bounds[bounds["bound"].isin([Address.of(metric).name for metric in metrics])].to_dict("records")
        self._bounds = {(b["run"], b["step"], b["test_env"], b["bound"]): b for b in bounds}
        last = runs[runs["last"] & runs["run"].isin(chosen["run"])].reindex(columns=["run", *dict.fromkeys(metrics)])
        self._at_last = {metric: set(last.loc[last[metric].notna(), "run"]) for metric in metrics}
        self._sources, self._runs = results.sources, runs
        self.is_empty = chosen.empty

    @cached_property
    def _unselected(self) -> dict[Any, str]:
        """Why the rule chooses nothing for a cell that has runs."""
        groups = single(self._runs).groupby(["dataset", "algorithm", "test_env_name"]).indices
        runs = single(self._runs)[["last", "cut", "n_test_envs", "source_env", "hparams_seed", "target_out_accuracy"]]
        return {
            place: f"`{self.rule}` needs {self.results.needs(self.rule, runs.iloc[rows])}."
            for place, rows in groups.items()
            if place not in self._chosen
        }

    def cell(self, dataset: str, label: str, metric: str, target: str) -> Cell:
        if target == self._sources.get((dataset, label)):
            return Cell(note="This environment is the source.")
        if not (rows := self._chosen.get((dataset, label, target))):
            return Cell(note=self._unselected.get((dataset, label, target), "No run holds out this target alone."))
        address = Address.of(metric)
        bounds = [self._bounds.get((row["run"], row["step"], row["test_env"], address.name), {}) for row in rows]
        # All trials or none: those that happen to have a value are no fair sample.
        for row, bound in zip(rows, bounds, strict=True):
            if math.isnan(row[metric]):
                return Cell(note=bound.get("reason") or self._why_missing(row, metric, bool(bound)))
        measured = [how_measured(text, metric) for text in {row["quantities"]: None for row in rows}]
        if unlike := _unlike(measured):
            return unlike
        flattered = self.results.quantity(metric).sign < 0 and address.name != "loss"
        trials = {row["trial_seed"]: row[metric] for row in rows}
        status, reads, flags = (
            frozenset(bound[key] for bound in bounds if bound.get(key)) for key in ("status", "reads", "flag")
        )
        return Cell(
            trials,
            float(np.mean(list(trials.values()))),
            frozenset([len(trials)]),
            status=frozenset() if address.term else status,  # a term alone proves nothing
            reads=frozenset() if address.term else reads,
            flags=flags | {_UNPAID for row in rows if address.name in json.loads(row["unpaid"])},
            measured=measured[0],
            unsound=flattered and any(row["near_chance"] or row["diverged"] for row in rows),
            fixed_head=rows[0]["fixed_head"] and self.results.quantity(metric).of_head,
        )

    def over_targets(self, dataset: str, label: str, metric: str, targets: Iterable[str]) -> Cell:
        if (dataset, label) not in self.rows:
            return Cell(note="The algorithm was not run on this dataset with these settings.")
        own = [target for target in targets if target != self._sources.get((dataset, label))]
        cells = [self.cell(dataset, label, metric, target) for target in own]
        return _average(cells, "target") if cells else Cell(note="The rows share no target.")

    def over_datasets(self, label: str, metric: str, targets: dict[str, list[str]], baseline: str) -> Cell:
        """For a metric that `is_relative`, this is the geometric mean of its ratios to the baseline's."""
        cells = [self.over_targets(dataset, label, metric, own) for dataset, own in targets.items()]
        if not self.results.is_relative(metric):
            return _average(cells, "dataset")
        bases = [self.over_targets(dataset, baseline, metric, own) for dataset, own in targets.items()]
        ratios = [_ratio(cell, base, baseline) for cell, base in zip(cells, bases, strict=True)]
        found = _average(ratios, "dataset", geometric_mean)
        return replace(found, trials={}) if label == baseline else found

    def _why_missing(self, row: Row, metric: str, has_bound: bool) -> str:
        address = Address.of(metric)
        if row["members"] and metric == "regret":
            return "An ensemble or a soup is one model, so nothing is selected."
        if metric == "worst_accuracy":
            return "The worst accuracy needs every target in each trial."
        if metric.startswith(LOGGED) or metric == "train_time":
            return "A selected run did not log this value."
        if metric == "agreement_r2":
            return "There is no line, and `agreement` says why."
        if has_bound:
            mend = f"`dbsharp measure --overwrite --bounds {address.name}` adds them."
            return f"A selected run has an older version of {address.name}, without today's terms. {mend}"
        if row["run"] in self._at_last[metric] and not isinstance(row["reason"], str):
            return "The selected step was not measured. `--selection last` shows the last step."
        if isinstance(row["reason"], str) and address.name in declared_in(row["quantities"]):
            return row["reason"]
        if not row["finished"]:
            return "A selected run was cut or is unfinished, so it has no bounds and no costly measures."
        if f"@{address.where}" in self.results.declared:
            return f"A selected run lacks it. `dbsharp measure --test_set {address.where}=FOLDER` adds it."
        if address.where not in ("", *PLACES):
            return f"A selected run has no value on {address.where}."
        return "A selected run lacks this metric. `dbsharp measure` adds it, or else its --overwrite."


def _unlike(measured: list[Facts]) -> Cell | None:
    names = " and ".join(each.name for each in differences(measured))
    return (
        Cell(note=f"Its runs differ in {names}. Run `dbsharp measure --overwrite` with one setting.") if names else None
    )


def _average(cells: list[Cell], of: str, mean: Any = fmean) -> Cell:
    """An average has a ± only where the cells share their trials, each of which is averaged first."""
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < len(cells):
        why = next(cell.note for cell in cells if cell.mean is None)
        hint = "`table --dataset` shows one." if of == "dataset" else why
        return Cell(note=f"An average needs every {of}. {hint}".strip() if means else why)
    if unlike := _unlike([cell.measured for cell in cells]):
        return unlike
    shared = cells[0].trials if all(cell.trials.keys() == cells[0].trials.keys() for cell in cells) else {}
    sets = {key: frozenset().union(*(getattr(c, key) for c in cells)) for key in ("counts", "status", "reads", "flags")}
    return Cell(
        {trial: mean([cell.trials[trial] for cell in cells]) for trial in shared},
        mean(means),
        measured=cells[0].measured,
        unsound=any(cell.unsound for cell in cells),
        fixed_head=any(cell.fixed_head for cell in cells),
        **sets,  # type: ignore[arg-type]
    )


def _ratio(cell: Cell, base: Cell, baseline: str) -> Cell:
    if cell.mean is None:
        return cell
    if base.mean is None or min(cell.mean, base.mean) <= 0:
        return Cell(note=f"A ratio needs values above 0, also of {baseline}. --baseline chooses another row.")
    paired = cell.trials.keys() == base.trials.keys()
    paired = paired and min([*cell.trials.values(), *base.trials.values()], default=0) > 0
    return _unlike([cell.measured, base.measured]) or replace(
        cell,
        trials={trial: value / base.trials[trial] for trial, value in cell.trials.items()} if paired else {},
        mean=cell.mean / base.mean,
        measured={},  # each dataset may have its own settings
        fixed_head=cell.fixed_head or base.fixed_head,
    )


def summaries_of(results: Results, rule: str, metrics: Sequence[str], by_trial: bool = False) -> list[Summary]:
    return [Summary(results, rule, metrics, trial) for trial in (results.trials if by_trial else [None])]


def tidy(summary: Summary, document: Document, baseline: str) -> list[Row]:
    """A record for each cell that has a value. Here an average is always that of all the targets."""
    if summary.is_empty:
        return []
    results, environments = summary.results, summary.results.environments
    cells: dict[tuple[str | None, str, str, str | None], Cell] = {}
    for (dataset, label), metric in ((row, metric) for row in summary.rows for metric in summary.metrics):
        for target in environments[dataset] if metric != "worst_accuracy" else ():
            cells[dataset, label, metric, target] = summary.cell(dataset, label, metric, target)
        cells[dataset, label, metric, None] = summary.over_targets(dataset, label, metric, environments[dataset])
    for label in dict.fromkeys(label for _, label in summary.rows) if len(environments) > 1 else ():
        for metric in summary.metrics:
            cells[None, label, metric, None] = summary.over_datasets(label, metric, environments, baseline)
    splits = {metric: results.quantity(metric).split for metric in summary.metrics}
    return [
        {"selection": summary.rule, "dataset": dataset or AVERAGE, "algorithm": label}
        | ({} if summary.trial is None else {"trial": summary.trial})
        | {"test_env": AVERAGE if target is None else target, "metric": metric, "mean": cell.mean}
        | {"stderr": cell.stderr, "n": min(cell.counts)}
        | {"status": " ".join(sorted(cell.status)) or None, "reads": " ".join(sorted(cell.reads)) or None}
        | {"vacuous": cell.vacuous if cell.status else None, "warnings": document.kinds(dataset, [label], target)}
        | {"flag": " ".join(sorted(cell.flags)) or None, "split": splits[metric]}
        | {"relative_to": baseline if dataset is None and results.is_relative(metric) else None}
        for (dataset, label, metric, target), cell in cells.items()
        if cell.mean is not None
    ]
