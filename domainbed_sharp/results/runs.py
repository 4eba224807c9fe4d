"""The intact records of one run folder's results.jsonl, as rows."""

import json
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.records.description import Description
from domainbed_sharp.records.files import Row, read_rows
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import PLACE_ARGS, TRAIN_DEFAULTS, parse_hparams
from domainbed_sharp.records.schema import NewerFormat
from domainbed_sharp.results.domainbed_names import ENVIRONMENTS
from domainbed_sharp.results.measured import join_measured
from domainbed_sharp.results.run_data import RunData, is_index, is_number

# These arguments place a run in a table. Any other that differs between runs keeps them apart.
PLACING = ("dataset", "algorithm", "test_envs", "trial_seed", "hparams_seed", "seed")


def read_run(folder: RunFolder, auto_lr: bool = False) -> list[RunData]:
    """Usually one run. Plain DomainBed appends to a used folder, which may then hold several."""
    try:
        description = folder.read_description()
    except NewerFormat:
        raise
    except UserError as error:
        warn(f"{error} The run is kept apart, since its engine is unknown.")
        description = Description(1, "unknown")
    groups = _grouped(read_rows(folder.results, warn), folder.results, auto_lr)
    if len(groups) > 1:
        warn(
            f"{folder.results} holds {len(groups)} runs with different arguments. They are kept apart, "
            "and get none of the folder's sharpness or bounds."
        )
    runs = [run for records in groups if (run := _run(folder, description, records, auto_lr))]
    if len(groups) == len(runs) == 1:
        join_measured(runs[0], folder, description)
    return runs


def _valid_args(args: Any) -> bool:
    return (
        isinstance(args, dict)
        and all(isinstance(args.get(name), str) and args[name].isprintable() for name in ("dataset", "algorithm"))
        and all(is_index(args.get(name, 0)) for name in ("trial_seed", "hparams_seed"))
        and isinstance(args.get("test_envs"), list)
        and bool(args["test_envs"])
        and all(map(is_index, args["test_envs"]))
    )


def _grouped(records: list[Row], path: Path, auto_lr: bool) -> list[list[Row]]:
    ignored = (*PLACE_ARGS, "holdout_fraction") if auto_lr else PLACE_ARGS
    groups: dict[str, list[Row]] = defaultdict(list)
    previous, key, invalid = None, None, 0
    for record in records:
        args = record.get("args")
        if args != previous:
            previous, key = args, None
            if _valid_args(args):
                key = json.dumps({k: v for k, v in record["args"].items() if k not in ignored}, sort_keys=True)
        if key and is_index(record.get("step")):
            groups[key].append(record)
        else:
            invalid += 1
    if invalid:
        warn(f"{path}: left out {invalid} records without a valid step, dataset, algorithm or test_envs.")
    return list(groups.values())


def _run(folder: RunFolder, description: Description, records: list[Row], auto_lr: bool) -> RunData | None:
    if auto_lr:  # both phases of an ERM++ run count as one record, the later value of each key winning
        records = [{name: value for record in records for name, value in record.items()}]
    args = TRAIN_DEFAULTS | records[0]["args"]
    targets = sorted(set(args["test_envs"]))
    n_envs = max(next(env for env in count() if f"env{env}_out_acc" not in record) for record in records)
    sources = [env for env in range(n_envs) if env not in targets]
    keys = [f"{'fd_' * auto_lr}env{env}_in_acc" for env in targets] + [f"env{env}_out_acc" for env in targets + sources]
    by_step = {}
    lacking: dict[str, list[int]] = defaultdict(list)
    for record in records:
        missing = next((key for key in keys if not (is_number(record.get(key)) and 0 <= record[key] <= 1)), None)
        if missing or not sources:
            lacking[missing or "a source environment"].append(record["step"])
        else:
            by_step[record["step"]] = record
    for key, steps in lacking.items():
        warn(f"{folder.results}: left out {len(steps)} records, from step {steps[0]}, where {key} is missing or NaN.")
    repeated = len(records) - len(by_step) - sum(map(len, lacking.values()))
    if repeated:
        warn(f"{folder.results}: left out {repeated} duplicate records of a restarted run; the later ones count.")
    if not by_step:
        return None
    finished, steps = folder.done.exists(), sorted(by_step)
    if finished and is_index(args["steps"]) and steps[-1] < args["steps"] - 1:
        warn(f"{folder.results} has no record of its last step, so step {steps[-1]} stands in for it.")

    table = np.array([[by_step[step][key] for key in keys] for step in steps], dtype=float)
    validation = np.ascontiguousarray(table[:, 2 * len(targets) :])
    rows = []
    for step, values, mean in zip(steps, table.tolist(), validation.mean(1).tolist(), strict=True):
        common = {"step": step, "last": step == steps[-1], "val_accuracy": mean, "_out": values[2 * len(targets) :]}
        for i, env in enumerate(targets):
            row = {"test_env": env, "accuracy": values[i], "target_out_accuracy": values[len(targets) + i]}
            if len(targets) == 2:
                row |= {"other_env": targets[1 - i], "other_accuracy": values[1 - i]}
            rows.append(common | row)
    names: Any = description.environments or ENVIRONMENTS.get(args["dataset"])
    names = names if names and len(names) == n_envs else range(n_envs)
    settings = _settings(args, description)
    return RunData(str(folder.path), args, settings, [str(n) for n in names], finished, len(steps), rows)


def _settings(args: Row, description: Description) -> Row:
    settings = {name: value for name, value in args.items() if name not in (*PLACING, *PLACE_ARGS, "hparams")}
    settings |= {"engine": description.engine, "fast": description.fast}
    if description.executed.path_version > 1 and not description.executed.in_memory:
        settings["data_path"] = description.executed.path_version
    settings |= {
        k: v for k, v in description.executed.flags().items() if k not in ("engine", "fast", "loop", "data_path")
    }
    try:
        hparams = args["hparams"] if isinstance(args["hparams"], dict) else parse_hparams(args["hparams"])
    except (UserError, TypeError):
        hparams = {"text": args["hparams"]}
    return settings | {f"hparams.{name}": value for name, value in hparams.items()}
