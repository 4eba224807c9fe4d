"""Measuring a finished run from its saved weights."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch

from domainbed_sharp.data.environments import split_environments
from domainbed_sharp.data.loaders import Source
from domainbed_sharp.engines.engine import default_device
from domainbed_sharp.engines.restore import build_predictor, engine_of, saved_hparams
from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.hook import environment_names, final_rows, store
from domainbed_sharp.hook.run import Run
from domainbed_sharp.hook.weights import load_state, read_checkpoint
from domainbed_sharp.measures.isolation import forked_generators, seed_everything
from domainbed_sharp.records.files import Row, read_rows
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import TRAIN_DEFAULTS
from domainbed_sharp.records.settings import HookSettings

ROUNDING = 0.002  # of accuracy, or one example if that is more: devices round differently


def wanted_settings(folder: RunFolder, changes: dict[str, Any], clean: bool) -> HookSettings | None:
    """The settings to measure with, or None if the folder already holds what `changes` asks for.

    What was measured before is measured again, so that new settings drop no measure or bound.
    """
    description = folder.read_description()
    recorded = description.get("clean_hook" if clean else "hook")
    if not recorded:
        return HookSettings.from_dict(changes)
    old = HookSettings.from_dict(recorded)
    new = HookSettings.from_dict(recorded | {"bounds": None} | changes)
    bounds = None if old.bounds is None or new.bounds is None else tuple(dict.fromkeys(old.bounds + new.bounds))
    new = replace(new, measures=tuple(dict.fromkeys(old.measures + new.measures)), bounds=bounds)
    complete = folder.rows_file("bounds", clean).exists() and (clean or description.get("stage") == "complete")
    return None if complete and new == old else new


def remeasure(folder: RunFolder, settings: HookSettings, data_dir: str | None, clean: bool = False) -> None:
    """Measure model.pkl, and model_best.pkl if there is one. Stores nothing unless the records are matched."""
    checkpoint = read_checkpoint(folder.model)
    rows = read_rows(folder.results, warn) if folder.results.exists() else []
    records = {row["step"]: row for row in rows if isinstance(row.get("step"), int)}
    if not records:
        raise UserError(f"{folder.results} has no record to check the rebuilt data against.")
    description = folder.read_description()
    states = {max(records): checkpoint["model_dict"]}
    if folder.best_model.exists():
        best = read_checkpoint(folder.best_model)
        if best.get("model_step") in records:
            states.setdefault(best["model_step"], best["model_dict"])

    with forked_generators():
        run = _rebuild(checkpoint, settings, data_dir, bool(description.get("fast")), clean, max(records) + 1)
        checks, measured = [], []
        for step, state in states.items():
            load_state(run.algorithm, state)
            evaluation = Evaluation(run)
            checks += _check_against(records[step], run, evaluation, clean)
            if evaluation.failure:
                raise evaluation.failure
            measured.append(final_rows(run, evaluation, step, len(records)))
    store(folder, measured, clean)
    engine = engine_of(checkpoint)
    fields = {"engine": engine.name, "fast": False, **engine.provenance(), **description}
    fields |= {"environments": environment_names(run.dataset)}
    if clean:
        fields |= {"clean_hook": asdict(settings), "clean_checks": checks}
    else:
        fields |= {"hook": asdict(settings), "checks": checks, "stage": "complete", "error": None}
    folder.describe(**fields)


def _rebuild(
    checkpoint: Row, settings: HookSettings, data_dir: str | None, fast: bool, clean: bool, n_steps: int
) -> Run:
    engine, hparams = engine_of(checkpoint), saved_hparams(checkpoint)
    args = TRAIN_DEFAULTS | checkpoint["args"] | ({"data_dir": data_dir} if data_dir else {})
    engine.check_data(args["dataset"], args["data_dir"])
    # The dataset comes straight after seeding: MNIST's environments are dealt by the global generator.
    seed_everything(args["seed"])
    dataset = engine.make_dataset(args, hparams | ({"data_augmentation": False} if clean else {}), fast)
    splits = {key: Source(s, dataset.N_WORKERS) for key, s in split_environments(dataset, args).items()}
    device = default_device()
    model = build_predictor(checkpoint).to(device)
    return Run(args, hparams, settings, engine.recipe(args["algorithm"]), model, dataset, splits, n_steps, device)


def _check_against(record: Row, run: Run, evaluation: Evaluation, clean: bool) -> list[Row]:
    """Evaluate every split, and compare those that training did not augment with their record."""
    noisy = run.batch_dependent or run.predicts_at_random()
    checks = []
    # Targets first: they are never augmented, so wrong data is found early.
    for env, split in sorted(run.splits, key=lambda key: key[0] not in run.targets):
        found, n = evaluation.pass_over((env, split)), len(run.splits[env, split])
        name = run.record_key((env, split))
        if name not in record or _augmented(run, env, clean):
            continue
        expected = record[name]
        tolerance = max(ROUNDING, 1 / n)
        if noisy:
            rate = (expected * n + 2) / (n + 4)  # a perfect score on a small split is no certainty
            tolerance += 4 * math.sqrt(2 * rate * (1 - rate) / n)
        if not abs(found - expected) <= tolerance + 1e-9:
            raise UserError(
                f"The rebuilt run does not match its record at step {record['step']}: {name} is {found:.4f}, "
                f"not {expected:.4f} ± {tolerance:.4f}. Nothing was stored. Is --data_dir the data, and is "
                "this the DomainBed checkout, that it was trained with?"
            )
        checks.append(
            {
                "step": record["step"],
                "key": name,
                "recorded": expected,
                "found": found,
                "tolerance": tolerance,
            }
        )
    if not checks:
        raise UserError("No split is free of augmentation, so the rebuilt data cannot be checked.")
    evaluation.readouts = {key: evaluation.readouts[key] for key in run.splits}
    return checks


def _augmented(run: Run, env: int, clean: bool) -> bool:
    data = run.dataset[env]
    if run.splits[env, "in"].in_memory:
        return False
    if clean and run.hparams.get("data_augmentation") and env not in run.targets:
        return True
    with forked_generators(0):
        return any(not torch.equal(data[0][0], data[0][0]) for _ in range(3))
