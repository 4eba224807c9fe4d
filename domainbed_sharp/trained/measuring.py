"""Measuring a finished run from its saved weights."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch

from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.errors import RunFailed, UserError
from domainbed_sharp.hook.cases import check_patterns
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.hook import final_rows, store, store_last
from domainbed_sharp.hook.quantities import declared
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.host.catalogue import default_device
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures.measure import THOROUGH
from domainbed_sharp.networks.python_modules import Trust
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.state.weights import load_state, read_model_file
from domainbed_sharp.store.description import Stage
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.fingerprints import weights_fingerprint
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.trained.run import TrainedRun, open_run
from domainbed_sharp.trained.stored import Stored

ROUNDING = 0.002  # of accuracy, or one example if that is more: devices round differently


def wanted_settings(folder: RunFolder, changes: Row, clean: bool) -> HookSettings | None:
    """The settings to measure with, or None if the folder already holds what `changes` to its own ask for."""
    stored = Stored(folder, clean)
    settings = stored.settings(changes)
    return settings if stored.lacks(settings) or stored.conflicts(changes) else None


def remeasure(
    folder: RunFolder,
    settings: HookSettings,
    data_dir: str | None,
    clean: bool = False,
    replaced: Collection[str] = (),
    trusted: Trust = False,
) -> None:
    """Measure model.pkl, and the selected checkpoints that were kept. Stores nothing unless the records are matched.

    A stored value stays as it is, unless its name is among the `replaced`.
    """
    stored = Stored(folder, clean)
    before, now = stored.description, declared(settings)
    trained = open_run(folder.path, data_dir=data_dir, device=default_device(), augment=not clean, trust_code=trusted)
    if not (records := trained.records):
        raise UserError(f"{folder.results} has no record to check the rebuilt data against.")
    states = selected_states(trained)
    effort = None if stored.is_rough(max(records)) else THOROUGH  # a run that was cut off ends as it would have
    stored.forget(replaced := now.keys() & replaced, states)
    wanted = [name for name, quantity in now.items() if stored.wants(name, quantity, states)]
    asked = replace(settings, bounds=tuple(name for name in wanted if name in BOUNDS))

    checks, measured, failures, last = [], [], list[str](), None
    with trained.evaluating(asked, max(records) + 1) as run:
        plain = ("curvature",) if clean else ()
        run.measures = {name: each for name, each in run.measures.items() if name in wanted and each.needs not in plain}
        check_patterns(run)
        for step, state in states.items():
            if state:
                load_state(run.algorithm, state)
            evaluation = Evaluation(run)
            checks += check_against(records[step], run, partial(trained.pass_over, evaluation, run, step), clean)
            if evaluation.failure:
                raise RunFailed(evaluation.failure)
            evaluation.readouts = {key: evaluation.readouts[key] for key in run.splits}
            last = last or evaluation
            measured.append(stored.merged(final_rows(run, evaluation, step, len(records), failures, effort), step))
    error = "; ".join(failures) or None
    if error and replaced:
        raise RunFailed(f"{error} (nothing was replaced)")
    if stored.is_of_other_weights:
        folder.clear_measures()
        folder.describe(test_sets={})
    stored.drop_unlike(folder, settings)
    store(folder, measured, clean)
    fields, catalogue = trained.data_fields() | {"quantities": stored.quantities(settings)}, trained.catalogue
    if not before.job:  # plain DomainBed may train into the folder again, and leave our files beside another model
        fields["measured_weights"] = weights_fingerprint(folder.model)
    if not before.versions:
        # The code that measures a run of plain DomainBed says nothing of the code that trained it.
        fields |= {"engine": catalogue.name, "fast": trained.execution.fast, **catalogue.provenance()}
    if clean:
        folder.describe(clean_hook=None if error else settings, clean_checks=checks, **fields)
    elif last:
        store_last(folder, run, last)
        folder.advance(Stage.MEASURING if error else Stage.COMPLETE, error, hook=settings, checks=checks, **fields)
    if error:
        raise RunFailed(f"{error} (everything else is stored)")


def selected_states(trained: TrainedRun) -> dict[int, Row | None]:
    """The weights of the selected checkpoints that were kept, by step. The last step comes first, and is loaded."""
    folder, states = trained.folder, dict[int, Row | None]({max(trained.records): None})
    for path in (folder.best_model, folder.ood_model) if trained.description.job else ():  # or else it is a fork's own
        if path.exists() and (best := read_model_file(path)).get("model_step") in trained.records:
            states.setdefault(best["model_step"], best["model_dict"])
    return states


def check_against(
    record: Row, run: Run, evaluate: Callable[[Key], float], clean: bool = False, targets_only: bool = False
) -> list[Row]:
    """Evaluate every split, and compare it with its record: closely, or within the noise of augmentation."""
    noisy = run.batch_dependent or run.predicts_at_random()
    checks = []
    # Targets first: they are never augmented, so wrong data is found early.
    for env, split in sorted(run.splits, key=lambda key: key[0] not in run.targets):
        if targets_only and env not in run.targets:
            break
        found = evaluate((env, split))
        name = run.record_key((env, split))
        augmented = _augmented(run, env, clean)
        if name not in record or (augmented and clean):
            continue
        n = run.evaluated_size((env, split), record["step"])
        expected = record[name]
        tolerance = max(ROUNDING, 1 / n)
        if noisy or augmented:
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
        raise UserError("No split has a record to compare with, so the rebuilt data cannot be checked.")
    return checks


def _augmented(run: Run, env: int, clean: bool) -> bool:
    data = run.dataset[env]
    if run.splits[env, "in"].in_memory:
        return False
    if clean and run.hparams.get("data_augmentation") and env in run.source_envs:
        return True
    with forked_generators(0):
        return any(not torch.equal(data[0][0], data[0][0]) for _ in range(3))
