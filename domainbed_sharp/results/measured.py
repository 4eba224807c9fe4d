"""Joining a folder's measures and bounds to its run's rows, step by step."""

import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from domainbed_sharp.errors import warn
from domainbed_sharp.records.description import Description
from domainbed_sharp.records.files import Row, read_rows
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.results.run_data import RunData, is_index, is_number

NOT_MEASURES = ("step", "env", "split", "role", "n", "reason")
BOUND_SETTINGS = ("n_cells", "partition", "partition_labels")
MEASURE_SETTINGS = ("measure_samples", "measure_params")


def join_measured(run: RunData, folder: RunFolder, description: Description) -> None:
    for clean in (False, True):
        if (path := folder.rows_file("sharpness", clean)).is_file():
            _join_measures(run, _valid_rows(path, ("step", "env", "n"), ("split",)), clean)
        if (path := folder.rows_file("bounds", clean)).is_file():
            hook = asdict(found) if (found := description.clean_hook if clean else description.hook) else {}
            _join_bounds(run, _valid_rows(path, ("step", "env"), ("bound", "loss")), clean, hook)


def _valid_rows(path: Path, indices: tuple[str, ...], names: tuple[str, ...]) -> list[Row]:
    rows = valid = read_rows(path, warn)
    for key in indices:
        valid = [row for row in valid if is_index(row.get(key))]
    for key in names:
        valid = [row for row in valid if isinstance(row.get(key), str)]
    if len(valid) < len(rows):
        warn(f"{path}: left out {len(rows) - len(valid)} rows without a valid {' or '.join(indices + names)}.")
    return valid


def _join_measures(run: RunData, rows: list[Row], clean: bool) -> None:
    """A run's measure is that of its pooled source in-splits: the mean over them, weighted by size."""
    suffix = "_clean" * clean
    splits: dict[tuple[int, str], dict[int, Row]] = defaultdict(dict)
    for row in rows:
        splits[row["step"], row["split"]][row["env"]] = row
    sources = [env for env in range(len(run.environments)) if env not in run.args["test_envs"]]
    for target in run.rows:
        by_env = splits.get((target["step"], "in"), {})
        pooled = [by_env.get(env, {}) for env in sources]
        sizes: list = [row.get("split_n", row.get("n", 0)) for row in pooled]
        if not all(sizes):
            continue
        total = sum(sizes)
        for name in pooled[0]:
            if name in NOT_MEASURES or name.endswith(("_n", "_stderr")):
                continue
            run.measures[name + suffix] = f"{name}_n" in pooled[0]
            try:
                target[name + suffix] = sum(row[name] * n for row, n in zip(pooled, sizes, strict=True)) / total
            except (KeyError, TypeError, OverflowError):
                target["reason"] = str(next((row["reason"] for row in pooled if "reason" in row), "It is null."))
        if not clean:
            flatness = {env: row.get("relative_flatness") for env, row in by_env.items() if env < len(run.environments)}
            target |= {f"env{env}_relative_flatness": v for env, v in flatness.items() if is_number(v)}
        held_out = [splits.get((target["step"], "out"), {}).get(env, {}).get("n", 0) for env in sources]
        if all(held_out):
            variance = sum(p * (1 - p) / n for p, n in zip(target["_out"], held_out, strict=True))
            target["val_stderr"] = math.sqrt(variance) / len(sources)


def _join_bounds(run: RunData, rows: list[Row], clean: bool, hook: Row) -> None:
    places = {(row["step"], row["test_env"]): row for row in run.rows}
    for row in run.rows:
        row["_measure_settings"] = repr([hook.get(name) for name in MEASURE_SETTINGS])
    for row in rows:
        key, name, value = (row["step"], row["env"]), row["bound"] + "_clean" * clean, row.get("value")
        if row["loss"] != "zero_one" or key not in places or name in places[key]:
            continue
        places[key][name] = value if is_number(value) else math.nan
        # Release 0.1.0 did not yet write a bound's settings into its row.
        old = {name: hook.get(name) for name in BOUND_SETTINGS} if row["bound"].startswith("robust") else {}
        used = row.get("settings", {} if row["bound"] == "robust_tight" else old)
        run.bounds.append(
            {"run": run.path, "step": key[0], "test_env": key[1], "bound": name, "value": places[key][name]}
            | {text: str(row.get(text) or "") for text in ("status", "reads", "reason")}
            | {"terms": row["terms"] if isinstance(row.get("terms"), dict) else {}}
            | {"settings": repr([row.get("delta"), used])}
        )
