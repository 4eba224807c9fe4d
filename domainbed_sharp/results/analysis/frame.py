"""Run folders as one DataFrame."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.records.warnings import WarningRecord, show, summed
from domainbed_sharp.results.analysis import agreement
from domainbed_sharp.results.analysis.checkpoint_warnings import selection_warnings
from domainbed_sharp.results.analysis.selection import select
from domainbed_sharp.results.grouping import labels
from domainbed_sharp.results.grouping.labels import LabelledRow
from domainbed_sharp.results.grouping.rows import rows_of
from domainbed_sharp.results.grouping.warnings import row_warnings
from domainbed_sharp.results.reading.domainbed_names import CLASSES
from domainbed_sharp.results.reading.gathering import gather
from domainbed_sharp.results.reading.measured import versions_apart
from domainbed_sharp.results.reading.metrics import BOUND_NAMES, EXTRAS, LOGGED
from domainbed_sharp.results.reading.run_data import BoundValue, RunData, is_index

Directories = str | Path | Iterable[str | Path]
COLLAPSED = 0.999  # share of the source examples predicted as one class
NEAR_CHANCE = 0.1  # of the way from chance to a perfect score
_ALWAYS = ("accuracy", "target_out_accuracy", "val_accuracy", "val_stderr", "other_env", "other_accuracy", "diverged")


@dataclass(frozen=True)
class Results:
    checkpoints: pd.DataFrame  # a row for each run, step and test environment, in the order of the tables
    bounds: pd.DataFrame  # a row for each of those and bound, with its status and terms
    environments: dict[str, list[str]]
    measures: dict[str, set[int]]  # the sizes of the samples that each was taken on, if it was
    n_records: int
    warnings: list[WarningRecord]
    notes: list[str]
    rows: list[LabelledRow]
    _selected: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def bound_names(self) -> list[str]:
        return list(self.bounds["bound"].unique())

    def metrics(self, wanted: Iterable[str] | None, default: Iterable[str] | None = None) -> list[str]:
        """`wanted`, checked; or else those of `default` that have data; or else all that have."""
        present = ["accuracy", "regret", *self.measures, *self.bound_names]
        frame, names = self.checkpoints, list(dict.fromkeys(wanted or ()))
        if names == ["all"] or (not names and default is None):
            return present + ["agreement_r2"] * ("agreement" in present)
        present += [
            name for name in EXTRAS if name == "worst_accuracy" or (name in frame and frame[name].notna().any())
        ]
        present += [name for name in frame if name.startswith(LOGGED)]
        names = [LOGGED + name if name not in present and LOGGED + name in present else name for name in names]
        for name in names:
            if name not in present:
                mend = "" if self.measures else " `dbsharp measure` adds sharpness and bounds to these runs."
                if self.measures and name in ("calibration_error", *agreement.NAMES):
                    mend = " `dbsharp measure --overwrite` adds it to runs of release 0.1.0."
                raise UserError(unknown("metric for these runs,", name, present) + mend)
        return names or [m for name in default or () for m in (name, f"{name}_clean") if m in present]

    def dataset(self, name: str | None) -> str:
        if name is None and len(self.environments) > 1:
            raise UserError(f"Choose one of the datasets with --dataset: {', '.join(self.environments)}.")
        if name is not None and name not in self.environments:
            raise UserError(unknown("dataset", name, self.environments))
        return name or next(iter(self.environments))

    def of_trial(self, trial: int) -> "Results":
        return replace(self, checkpoints=self.checkpoints[self.checkpoints["trial_seed"] == trial], _selected={})

    @property
    def trials(self) -> list[int]:
        return sorted(self.checkpoints["trial_seed"].unique().tolist())

    def selected(self, rule: str) -> pd.DataFrame:
        if rule not in self._selected:
            self._selected[rule] = select(self.checkpoints, rule)
        return self._selected[rule]

    def warnings_under(self, rules: Iterable[str], more: Iterable[WarningRecord] = ()) -> list[WarningRecord]:
        """All that an output which shows these selection rules has to give."""
        return summed([*self.warnings, *selection_warnings(self.checkpoints, list(rules), self.selected), *more])


class _Shared(list):
    """pandas copies `attrs` deeply at every operation."""

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


def with_warnings(table: pd.DataFrame, found: list[WarningRecord], earlier: pd.DataFrame | None = None) -> pd.DataFrame:
    """For the Python API: put them in `attrs`, and print those that `earlier` has not given."""
    given = [] if earlier is None else earlier.attrs.get("warnings", [])
    new = [each for each in summed(found) if not any(each.cause in old["cause"] for old in given)]
    show(new)
    table.attrs = {"warnings": _Shared([*given, *map(asdict, new)])}
    return table


def settings_by_row(frame: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By label, for one dataset. The column is text so that a frame can go through a CSV; only this reads it."""
    rows = frame[["algorithm", "settings"]].drop_duplicates("algorithm")
    return {label: json.loads(text) for label, text in rows.itertuples(index=False)}


def load_results(directory: Directories, *, include_unfinished: bool = False) -> pd.DataFrame:
    """A row for each run, checkpoint and test environment of one or several sweeps. See docs/python.md.

    Its warnings are printed on standard error, and kept in `attrs["warnings"]`.
    """
    results = read_results(directory, include_unfinished, for_python=True)
    frame = results.checkpoints
    return with_warnings(
        frame.loc[:, [not name.startswith("_") for name in frame.columns]], results.warnings_under(["iid"])
    )


def read_results(
    directory: Directories,
    include_unfinished: bool = False,
    auto_lr: bool = False,
    for_python: bool = False,
    metrics: Iterable[str] | None = None,
    with_hparams: bool = False,
) -> Results:
    """Logged values and `agreement` take time, so they are read only for Python, or where `metrics` may name them."""
    wanted = set(metrics or ())
    with_logged = for_python or bool(wanted - {"all", "accuracy", "regret", "relative_flatness", *EXTRAS, *BOUND_NAMES})
    directories = [Path(each) for each in ([directory] if isinstance(directory, (str, Path)) else directory)]
    reading, notes = gather(directories, include_unfinished, auto_lr, for_python, with_logged)
    runs, unlike = versions_apart(reading.runs)
    runs = agreement.with_agreement(runs) if for_python or wanted & {"all", *agreement.NAMES} else runs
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

    bounds = pd.DataFrame([bound for _, run in placed for bound in run.measured.bounds], columns=BoundValue._fields)
    bounds.insert(0, "run", np.repeat(_objects(r.path for _, r in placed), [len(r.measured.bounds) for _, r in placed]))
    mixed = bounds.groupby("bound")["settings"].nunique().loc[lambda counts: counts > 1]
    if len(mixed):
        cause = f"The runs differ in delta or the partition for {', '.join(mixed.index)}, so those are not comparable."
        warnings.append(WarningRecord("bound_settings", cause, "Run `dbsharp measure` with one setting."))
    frame = _frame(placed, for_python or with_hparams)
    measures: dict[str, set[int]] = {}
    for _, run in placed:
        for name, size in run.measured.samples.items():
            measures.setdefault(name, set()).update([size] if size else [])
    measures = {name: sizes for name, sizes in measures.items() if frame[name].dtype == float}
    environments = {each.row.dataset: list(each.row.environments) for each in rows}
    n_records = sum(len(run.steps) for _, run in placed)
    return Results(frame, bounds, environments, measures, n_records, summed(warnings), notes, rows)


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, object)


def _frame(placed: list[tuple[LabelledRow, RunData]], with_hparams: bool) -> pd.DataFrame:
    """Filled in place, a block of rows for each run, since a large sweep has millions of values."""
    runs = [run for _, run in placed]
    lengths = np.array([run.target_in.size for run in runs])
    names = [*_ALWAYS, *(name for names in dict.fromkeys(run.measured.names for run in runs) for name in names)]
    names += {bound.bound: None for run in runs for bound in run.measured.bounds}
    names += {name: None for run in runs for name in run.measured.on_targets}
    names += {f"logged_{name}": None for run in runs for name in run.logged}
    column = {name: index for index, name in enumerate(dict.fromkeys(names))}
    values = np.full((lengths.sum(), len(column)), np.nan, order="F")
    reasons = np.full(len(values), np.nan, dtype=object)
    for run, end, length in zip(runs, lengths.cumsum(), lengths, strict=True):
        values[end - length : end] = _block(run, column).reshape(length, -1)
        for index, reason in run.measured.reasons.items():
            reasons[end - length : end].reshape(run.target_in.shape)[index] = reason

    settings = {id(each): json.dumps(each.settings, sort_keys=True) for each in {id(e): e for e, _ in placed}.values()}
    about = pd.DataFrame(_about(each, run, settings[id(each)], with_hparams) for each, run in placed)
    columns: dict[str, Any] = {name: about[name].array.repeat(lengths) for name in about}
    columns["step"] = np.concatenate([run.steps.repeat(len(run.slot.test_envs)) for run in runs])
    columns["last"] = columns["step"] == np.repeat([run.steps[-1] for run in runs], lengths)
    columns["test_env"] = np.concatenate([np.tile(run.slot.test_envs, len(run.steps)) for run in runs])
    by_run = (np.tile(_objects(e.row.environments[env] for env in r.slot.test_envs), len(r.steps)) for e, r in placed)
    columns["test_env_name"] = np.concatenate(list(by_run))
    columns |= {name: values[:, index] for name, index in column.items() if name not in columns}
    chance = 1 / np.repeat([len(r.description.classes) or CLASSES.get(r.slot.dataset, np.nan) for r in runs], lengths)
    near = columns["val_accuracy"] < chance + NEAR_CHANCE * (1 - chance)
    flags = {
        "gap": columns["val_accuracy"] - columns["accuracy"],
        "near_chance": near | (columns.get("top_class_share", 0) >= COLLAPSED),
        "diverged": columns["diverged"] > 0,
    }
    return pd.DataFrame(columns | flags | {"reason": reasons}, copy=False)


def _block(run: RunData, column: dict[str, int]) -> np.ndarray:
    """steps × test environments × columns"""
    block, targets = np.full((*run.target_in.shape, len(column)), np.nan), run.slot.test_envs
    if run.measured.names:
        block[..., [column[name] for name in run.measured.names]] = run.measured.values[:, None]
    for name, values in run.logged.items():
        block[..., column[f"logged_{name}"]] = values[:, None]
    for name, values in run.measured.on_targets.items():
        block[..., column[name]] = values
    index = {step: index for index, step in enumerate(run.steps.tolist())}
    for bound in run.measured.bounds:
        block[index[bound.step], targets.index(bound.test_env), column[bound.bound]] = bound.value
    block[..., column["accuracy"]], block[..., column["target_out_accuracy"]] = run.target_in, run.target_out
    block[..., column["val_accuracy"]] = run.validation[:, None]
    if len(targets) == 2:
        block[..., column["other_env"]], block[..., column["other_accuracy"]] = targets[::-1], run.target_in[:, ::-1]
    return block


def _about(each: LabelledRow, run: RunData, settings: str, with_hparams: bool) -> dict[str, Any]:
    hook = run.description.hook or run.description.clean_hook
    return {
        "run": run.path,
        "dataset": each.row.dataset,
        "algorithm": each.label,
        "family": each.family,
        "algorithm_name": run.slot.algorithm,
        "engine": run.description.engine,
        "fast": run.description.fast,
        "settings": settings,
        "trial_seed": run.slot.trial_seed,
        "hparams_seed": run.slot.hparams_seed,
        "n_envs": len(run.environments),
        "n_test_envs": len(run.slot.test_envs),
        "source_env": np.nan if each.row.source is None else each.row.source,
        "finished": run.finished,
        "train_time": run.seconds,
        "members": sum(member.used for member in combined.members) if (combined := run.description.combined) else 0,
        "_averaged_from": first if is_index(first := run.description.averager.get("first_step")) else 0,
        "_measure_settings": repr(hook and (hook.measure_samples, hook.measure_params)),
        **({f"hparam_{name}": _hashable(value) for name, value in run.hparams.items()} if with_hparams else {}),
    }


def _hashable(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, (list, dict)) else value
