"""Run folders as the results of a sweep: its checkpoints, its rows and its warnings."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis import agreement, selection
from domainbed_sharp.results.analysis.checkpoint_warnings import selection_warnings
from domainbed_sharp.results.analysis.checkpoints import checkpoint_frame
from domainbed_sharp.results.analysis.lookup import looked_up, sharpnesses
from domainbed_sharp.results.analysis.selection import BY, RULES, SELECTED, ends, scores_under, select, selecting_by
from domainbed_sharp.results.grouping import labels
from domainbed_sharp.results.grouping.comparability import differences, of_quantity
from domainbed_sharp.results.grouping.labels import LabelledRow, chosen_labels
from domainbed_sharp.results.grouping.rows import rows_of
from domainbed_sharp.results.grouping.warnings import cut_searches, row_warnings, uneven_lengths
from domainbed_sharp.results.reading.gathering import gather
from domainbed_sharp.results.reading.measured import versions_apart
from domainbed_sharp.results.reading.metrics import (
    CALIBRATED,
    LOGGED,
    MAIN_BOUND,
    METRICS,
    OF_HEAD,
    Address,
    default_quantity,
)
from domainbed_sharp.results.reading.run_data import BoundValue, RunData, Wanted
from domainbed_sharp.store.quantities import CLEAN, Quantity
from domainbed_sharp.store.warnings import WarningRecord, show, summed

Directories = str | Path | Iterable[str | Path]
_ALWAYS_READ = (f"{MAIN_BOUND}.shift", *(f"{name}@target" for name in (*CALIBRATED, OF_HEAD + CLEAN)))


@dataclass(frozen=True)
class Results:
    checkpoints: pd.DataFrame  # a row for each run, step and test environment, in the order of the tables
    bounds: pd.DataFrame  # a row for each of those and bound, with its status and terms
    environments: dict[str, list[str]]  # by dataset, the names of those that can be targets
    targets: dict[str, list[int]]  # and their numbers
    measures: dict[str, set[int]]  # the sizes of the samples that each was taken on, if it was
    n_records: int
    warnings: list[WarningRecord]
    notes: list[WarningRecord]  # what a reader must know, though nothing is wrong
    rows: list[LabelledRow]
    declared: dict[str, Quantity]  # the measures and bounds, as the runs declare them
    _selected: dict[str, pd.DataFrame] = field(default_factory=dict)

    @cached_property
    def bound_names(self) -> list[str]:
        return list(self.bounds["bound"].unique())

    @cached_property
    def telling_bounds(self) -> list[str]:
        """The bounds without the papers' literal formulas, and without any other that is mostly vacuous."""
        bounds = self.bounds[self.bounds["status"] != "diagnostic"].astype({"value": float})
        return [str(name) for name, value in bounds.groupby("bound", sort=False)["value"].median().items() if value < 1]

    @cached_property
    def ends(self) -> pd.DataFrame:
        return ends(self.checkpoints)

    @cached_property
    def sharpnesses(self) -> list[str]:
        return sharpnesses(self.ends)

    def quantity(self, metric: str) -> Quantity:
        address = Address.of(metric)
        return address.quantity(self.declared.get(address.name) or default_quantity(address.name))

    def titles(self, metrics: Collection[str]) -> dict[str, str]:
        """A plain name says where it is taken if it stands beside itself on the target."""
        found = {}
        for metric in metrics:
            where = self.quantity(metric).where if f"{metric}@target" in metrics else None
            found[metric] = self.quantity(f"{metric}@{where}" if where else metric).title or metric
        return found

    def is_relative(self, metric: str) -> bool:
        """Whether its scale is its dataset's own, as a sharpness's is, so that only ratios can be averaged."""
        name, quantity = Address.of(metric).name, self.quantity(metric)
        return name in self.measures and name != "loss" and not quantity.unit and quantity.better == "lower"

    def metrics(self, wanted: Iterable[str] | None, default: Iterable[str] | None = None) -> list[str]:
        """`wanted`, which `read_results` has looked up; or else those of `default` that have data; or else all."""
        frame, names = self.checkpoints, list(dict.fromkeys(wanted or ()))
        if names == ["all"] or (not names and default is None):
            plain = [
                "accuracy",
                "regret",
                *self.measures,
                *self.bound_names,
                *frame.columns.intersection(["agreement_r2"]),
            ]
            return list(dict.fromkeys([*plain, *self.averages]))
        if names:
            own = {*METRICS, *self.declared}
            return [LOGGED + name if name not in own and LOGGED + name in frame else name for name in names]
        return [name for name in dict.fromkeys(default or ()) if name in frame or name in SELECTED]

    @property
    def headline(self) -> list[str]:
        """The metrics of a table that names none: the accuracy, and each dataset's official score."""
        official = (each.row.runs[0].description.protocol.score for each in self.rows)
        return self.metrics(None, ["accuracy", *filter(None, official)])

    @property
    def bound(self) -> str | None:
        """The one that an output shows unasked."""
        return MAIN_BOUND if MAIN_BOUND in self.bound_names else next(iter(self.telling_bounds), None)

    @property
    def averages(self) -> list[str]:
        """What stands beside the headline unasked: sharpness, the bound and its terms, and what a plugin calls main."""
        flat = [*self.sharpnesses[:1], *(f"{name}@target" for name in self.sharpnesses[:1]), *self.sharpnesses[1:]]
        bound = [self.bound, f"{MAIN_BOUND}.shift", f"{MAIN_BOUND}.robustness"] if self.bound else []
        main = (name for name, each in self.declared.items() if each.role == "main" and name not in self.headline)
        return self.metrics(None, [*flat, *bound, *main])

    def baseline(self, asked: str | None = None) -> str:
        """The label of the row that others are held against: ERM's, or else that of the first that was trained."""
        trained = [each for each in self.rows if not each.row.untrained] or self.rows
        usual = "ERM" if any(each.row.algorithm == "ERM" for each in trained) else trained[0].label
        return chosen_labels(self.ends, [asked or usual])[0]

    def shared_targets(self, rule: str, dataset: str, labels: Collection[str]) -> list[str]:
        """The targets that all these rows have. A row for which the rule chooses nothing is passed over."""
        chosen = self.selected(rule)
        chosen = chosen.loc[(chosen["dataset"] == dataset) & chosen["algorithm"].isin(labels)]
        having = chosen.groupby("algorithm")["test_env_name"].unique().to_dict()
        return [
            name
            for name in self.environments[dataset]
            if all(name in own or name == self.sources.get((dataset, label)) for label, own in having.items())
        ]

    @cached_property
    def sources(self) -> dict[tuple[str, str], str]:
        """By dataset and label, the one source of a row that has only one."""
        return {
            (e.row.dataset, e.label): e.row.environments[e.row.source] for e in self.rows if e.row.source is not None
        }

    def dataset(self, name: str | None) -> str:
        if name is None and len(self.environments) > 1:
            raise UserError(f"Choose one of the datasets with --dataset: {', '.join(self.environments)}.")
        if name is not None and name not in self.environments:
            raise UserError(unknown("dataset", name, self.environments))
        return name or next(iter(self.environments))

    @property
    def rules(self) -> list[str]:
        """The selection rules, without `ood` if no run has a validation domain."""
        return [rule for rule in RULES if rule != "ood" or "ood_accuracy" in self.checkpoints]

    def by(self, rule: str) -> str:
        """What the rule compares, as the end of a phrase, unless that is the accuracy."""
        found = scores_under(self.checkpoints, rule)
        names = ["accuracy"] if found is None else list(found.unique())
        return "" if names == ["accuracy"] else f", by {'each official score' if names[1:] else names[0]}"

    def title(self, rule: str) -> str:
        return RULES[rule].title + self.by(rule)

    def needs(self, rule: str, runs: pd.DataFrame | None = None) -> str:
        if rule == "flat" and self.by(rule):
            return "selection by accuracy"
        lacking = selection.needs(self.ends if runs is None else runs, rule)
        return lacking + (", and the score to select by at every checkpoint" if self.by(rule) else "")

    def by_accuracy(self) -> "Results":
        if BY not in self.checkpoints:
            return self
        return replace(self, checkpoints=self.checkpoints.drop(columns=BY), _selected={})

    def classes(self, dataset: str, labels: Collection[str]) -> tuple[str, ...]:
        """The names of the classes that these rows share."""
        own = (each.row for each in self.rows if each.row.dataset == dataset and each.label in labels)
        names = {run.description.classes for row in own for run in row.runs} - {()}
        if len(names) > 1:
            raise UserError(f"The rows of {dataset} have different classes. Choose some with --algorithms.")
        return names.pop() if names else ()

    @property
    def trials(self) -> list[int]:
        return sorted(self.checkpoints["trial_seed"].unique().tolist())

    def selected(self, rule: str) -> pd.DataFrame:
        if rule not in self._selected:
            self._selected[rule] = select(self.checkpoints, rule)
        return self._selected[rule]

    def warnings_under(
        self, rules: Iterable[str], more: Iterable[WarningRecord] = (), dataset: str | None = None
    ) -> list[WarningRecord]:
        """All the warnings of an output that shows these selection rules, on one dataset or on all."""
        found = summed([*self.warnings, *selection_warnings(self.checkpoints, list(rules), self.selected), *more])
        return [each for each in found if not each.cells or each.concerns(dataset, None)]


class _Shared(list):
    """pandas copies `attrs` deeply at every operation."""

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


def with_warnings(table: pd.DataFrame, found: list[WarningRecord], earlier: pd.DataFrame | None = None) -> pd.DataFrame:
    """Put the warnings in `attrs` for the Python API, and print those that `earlier` has not given."""
    given = [] if earlier is None else earlier.attrs.get("warnings", [])
    new = [each for each in summed(found) if not any(each.cause in old["cause"] for old in given)]
    show(new)
    table.attrs = (table if earlier is None else earlier).attrs | {"warnings": _Shared([*given, *map(asdict, new)])}
    return table


def load_results(directory: Directories, *, include_unfinished: bool = False) -> pd.DataFrame:
    """A row for each run, checkpoint and test environment of one or several sweeps. See docs/reference/python.md.

    Its warnings are printed on standard error, and kept in `attrs["warnings"]`.
    """
    results = read_results(directory, include_unfinished, for_python=True)
    frame = with_warnings(results.checkpoints, results.warnings_under(["iid"]))
    if results.notes:
        frame.attrs["notes"] = _Shared(note.cause for note in results.notes)
    return frame


def read_results(
    directory: Directories,
    include_unfinished: bool = False,
    auto_lr: bool = False,
    for_python: bool = False,
    metrics: Iterable[str] | None = None,
    with_hparams: bool = False,
    select_by: str | None = None,
    rules: Collection[str] | None = None,
) -> Results:
    """Python gets everything. A command gets the `metrics` that it names, and the steps that its `rules` can choose."""
    asked = [name for name in metrics or () if name != "all"]
    every_step = rules is None or bool(select_by or {*rules} - {"iid", "ood", "oracle", "last"})
    wanted = Wanted(None if for_python else frozenset([*asked, *_ALWAYS_READ]), every_step, auto_lr)
    directories = [Path(each) for each in ([directory] if isinstance(directory, (str, Path)) else directory)]
    reading, notes = gather(directories, include_unfinished, wanted, for_python)
    runs, unlike = versions_apart(reading.runs)
    runs = agreement.with_agreement(runs) if for_python or {*(metrics or ())} & {"all", *agreement.NAMES} else runs
    groups: dict[tuple, list[RunData]] = defaultdict(list)
    for run, dataset in zip(runs, labels.dataset_labels(runs), strict=True):
        groups[(*dataset, run.slot.algorithm)].append(run)
    found = [rows_of(dataset, environments, runs) for (dataset, environments, _), runs in groups.items()]
    rows = labels.labelled([row for own, _ in found for row in own])
    placed = [(each, run) for each in rows for run in each.row.runs]
    cells = {run.path: each.cells(run.slot.test_envs) for each, run in placed}
    warnings = [
        replace(warning, cells=tuple(cell for path in warning.runs for cell in cells.get(path, ())))
        for warning in [*reading.warnings, *unlike, *(warning for _, own in found for warning in own)]
    ]
    warnings += row_warnings(rows, reading.absent)

    values = [(run.path, *bound) for _, run in placed for bound in run.measured.bounds]
    bounds = pd.DataFrame(values, columns=["run", *BoundValue._fields])
    frame = looked_up(selecting_by(checkpoint_frame(rows, for_python or with_hparams), select_by), asked)
    frame.attrs["names"] = _Shared([*frame["algorithm"].unique(), *frame["family"].unique()])  # for `panel.looks`
    measures: dict[str, set[int]] = {}
    for _, run in placed:
        for name, size in run.measured.samples.items():
            measures.setdefault(name, set()).update([size] if size else [])
    measures = {name: sizes for name, sizes in measures.items() if frame[name].dtype == float}
    declared = _declared([run.measured.quantities for _, run in placed])
    envs: dict[str, set[int]] = defaultdict(set)
    for each, run in placed:
        envs[each.row.dataset].update(
            run.description.protocol.targets or range(len(run.environments)), run.slot.test_envs
        )
    targets = {dataset: sorted(own) for dataset, own in envs.items()}
    environments = {(row := each.row).dataset: [row.environments[env] for env in targets[row.dataset]] for each in rows}
    n_records = sum(len(run.steps) for _, run in placed)
    remarks = [*(WarningRecord("done", note) for note in notes), *uneven_lengths(rows), *cut_searches(rows)]
    remarks += summed(WarningRecord("copies", note) for _, run in placed for note in run.description.notes)
    return Results(frame, bounds, environments, targets, measures, n_records, summed(warnings), remarks, rows, declared)


def _declared(tables: list[dict[str, Quantity]]) -> dict[str, Quantity]:
    """What a run declares itself comes before the defaults. Only the settings that all the runs share are kept."""
    by_name: dict[str, list[Quantity]] = defaultdict(list)
    for table in {id(table): table for table in tables}.values():
        for name, quantity in table.items():
            by_name[name].append(quantity)
    found = {}
    for name, own in by_name.items():
        fullest = max(own, key=lambda each: replace(each, settings={}) != default_quantity(name))
        unlike = {each.name for each in differences(map(of_quantity, own))}
        found[name] = replace(fullest, settings={k: v for k, v in fullest.settings.items() if k not in unlike})
    return found
