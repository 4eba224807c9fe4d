"""Run folders as one DataFrame."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from domainbed_sharp.errors import UserError, unknown, warn
from domainbed_sharp.records.folder import RunFolder, find_runs
from domainbed_sharp.results import labels
from domainbed_sharp.results.domainbed_names import algorithm_rank, dataset_rank
from domainbed_sharp.results.run_data import RunData
from domainbed_sharp.results.runs import read_run

Directories = str | Path | Iterable[str | Path]
OPTIONAL_COLUMNS = ("val_stderr", "other_env", "other_accuracy", "reason", "_measure_settings")
BOUND_COLUMNS = ("run", "step", "test_env", "bound", "value", "status", "reads", "reason", "terms", "settings")


@dataclass(frozen=True)
class Results:
    checkpoints: pd.DataFrame  # a row for each run, step and test environment, in the order of the tables
    bounds: pd.DataFrame  # a row for each of those and bound, with its status and terms
    environments: dict[str, list[str]]
    measures: dict[str, bool]  # whether each was taken on a sample
    n_records: int

    @property
    def bound_names(self) -> list[str]:
        return list(self.bounds["bound"].unique())

    def metrics(self, wanted: Iterable[str] | None, default: Iterable[str] | None = None) -> list[str]:
        """`wanted`, checked; or else those of `default` that have data; or else all that have."""
        present = ["accuracy", "regret", *self.measures, *self.bound_names]
        names = list(dict.fromkeys(wanted or ()))
        if names == ["all"] or (not names and default is None):
            return present
        for name in names:
            if name not in present:
                mend = "" if self.measures else " `dbsharp measure` adds sharpness and bounds to these runs."
                raise UserError(unknown("metric for these runs,", name, present) + mend)
        return names or [m for name in default or () for m in (name, f"{name}_clean") if m in present]


def load_results(directory: Directories, *, include_unfinished: bool = False) -> pd.DataFrame:
    """A row for each run, checkpoint and test environment of one or several sweeps. See docs/python.md.

    Whatever is left out is named on standard error.
    """
    frame = read_results(directory, include_unfinished).checkpoints
    return frame.loc[:, [not name.startswith("_") for name in frame.columns]]


def read_results(directory: Directories, include_unfinished: bool = False, auto_lr: bool = False) -> Results:
    directories = [directory] if isinstance(directory, (str, Path)) else list(directory)
    folders = {run.path.resolve(): run for each in directories for run in find_runs(each)}
    runs, unfinished = _read(folders.values(), include_unfinished, auto_lr)
    if not runs:
        mend = "Add --include_unfinished to count them." if unfinished else "Give the --output_dir of a sweep."
        raise UserError(
            f"There is no finished run with records in {', '.join(map(str, directories))} "
            f"({unfinished} unfinished). {mend}"
        )
    runs = labels.distinct_runs(runs)
    named = zip(runs, labels.dataset_labels(runs), labels.algorithm_labels(runs), strict=True)
    ordered = sorted(named, key=lambda n: (dataset_rank(n[1]), algorithm_rank(n[0].args["algorithm"]), n[2]))
    about = pd.DataFrame(_about(run, dataset, *names) for run, dataset, names in ordered)
    rows = pd.DataFrame([row for run, _, _ in ordered for row in run.rows]).drop(columns="_out")
    about = about.loc[about.index.repeat([len(run.rows) for run, _, _ in ordered])].reset_index(drop=True)
    frame = pd.concat([about, rows.drop(columns=about.columns, errors="ignore")], axis=1)
    measures = {name: sampled for run in runs for name, sampled in run.measures.items() if name not in about}
    frame = frame.reindex(columns=list(dict.fromkeys([*frame.columns, *OPTIONAL_COLUMNS, *measures])))
    environments = {dataset: run.environments for run, dataset, _ in ordered}
    names = [environments[d][env] for d, env in zip(frame["dataset"].tolist(), frame["test_env"].tolist(), strict=True)]
    frame.insert(list(frame.columns).index("test_env") + 1, "test_env_name", names)
    bounds = pd.DataFrame([row for run in runs for row in run.bounds], columns=BOUND_COLUMNS)
    mixed = bounds.groupby("bound")["settings"].nunique().loc[lambda counts: counts > 1]
    if len(mixed):
        warn(f"The runs differ in delta or the partition for {', '.join(mixed.index)}, so those are not comparable.")
    return Results(frame, bounds, environments, measures, sum(run.n_records for run in runs))


def _read(folders: Iterable[RunFolder], include_unfinished: bool, auto_lr: bool) -> tuple[list[RunData], int]:
    runs: list[RunData] = []
    unfinished = []
    for folder in folders:
        try:
            if not folder.results.is_file():
                if folder.done.exists():
                    warn(f"{folder.path} is marked done and has no results.jsonl, so it is left out.")
            elif include_unfinished or folder.done.exists():
                runs += read_run(folder, auto_lr)
            else:
                unfinished.append(str(folder.path))
        except OSError as error:
            warn(f"{folder.path} is left out: {error}.")
    if unfinished:
        more = f" and {len(unfinished) - 10} more" if len(unfinished) > 10 else ""
        warn(
            f"Left out {len(unfinished)} unfinished runs (--include_unfinished counts them): "
            f"{', '.join(unfinished[:10])}{more}."
        )
    return runs, len(unfinished)


def _about(run: RunData, dataset: str, label: str, family: str) -> dict[str, object]:
    return {
        "run": run.path,
        "dataset": dataset,
        "algorithm": label,
        "family": family,
        "algorithm_name": run.args["algorithm"],
        "engine": run.settings["engine"],
        "fast": run.settings["fast"],
        "settings": json.dumps(run.settings, sort_keys=True),
        "trial_seed": run.args["trial_seed"],
        "hparams_seed": run.args["hparams_seed"],
        "n_envs": len(run.environments),
        "n_test_envs": len(set(run.args["test_envs"])),
        "finished": run.finished,
    }
