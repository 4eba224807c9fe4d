"""A checkpoint's measures: each split of a run as a case of the one interface."""

import math
from collections.abc import Collection, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.data.splits import EVAL_BATCH, large_batch
from domainbed_sharp.errors import noted_failure
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.measures.calibration import NoTemperature, fitted_temperature
from domainbed_sharp.measures.measure import AT_CHECKPOINTS, Case, Effort, Examples
from domainbed_sharp.measures.network import NOTHING_TRAINS, Batches, Unmeasurable, measuring
from domainbed_sharp.measures.readout import DIVERGED, Readout
from domainbed_sharp.measures.traces import LEAST_DRAWS
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.quantities import CLASS_SCORES

SECOND_ORDER_COST = 4  # the memory that an example takes in a Hessian's product, as a multiple of that in a step
ENSEMBLE = "An ensemble has no weights of its own."


def final_effort(run: Run) -> Effort:
    """The effort at the last and the selected steps. Fewer draws than LEAST_DRAWS would often understate their error,
    so only a run of a few steps, which tries a setup, gets fewer."""
    return Effort(0.05, min(64, max(LEAST_DRAWS, run.n_steps // 10), run.n_steps))


def check_patterns(run: Run) -> None:
    """Refuse a --measure_params that no measure could work with, before anything is measured."""
    algorithm, patterns = predictor_of(run.algorithm), run.settings.measure_params
    if patterns and not run.is_ensemble:
        with measuring(algorithm, algorithm.predict) as network:
            network.used(run.sources().first_inputs(2).to(run.device), patterns)


def measured(
    run: Run, readouts: dict[Key, Readout], step: int, effort: Effort, failures: list[str], only: Collection[int] = ()
) -> tuple[list[Row], list[Row]]:
    """The rows of sharpness.jsonl and of blocks.jsonl. The algorithm must have that step's weights.

    A measure that fails is null, and is added to `failures`. The others are not affected.
    With `only`, other environments get no rows.
    """
    algorithm, temperature = predictor_of(run.algorithm), cache(partial(_temperature, run, readouts))
    rows, blocks, seed, patterns = [], [], run.config.seed, run.settings.measure_params
    # A trial's runs share the seed, so that paired differences are less noisy. The sources are pooled, and share a cap.
    whole_cap = effort._replace(seed=run.config.trial_seed)
    shared_cap = whole_cap._replace(passes=min(effort.passes, max(LEAST_DRAWS, effort.passes // len(run.source_envs))))
    with measuring(algorithm, algorithm.predict) as network:
        network.untrained = ENSEMBLE if run.is_ensemble else NOTHING_TRAINS if run.recipe.is_untrained else None
        for (env, split), readout in readouts.items():
            if only and env not in only:
                continue
            own = shared_cap if env in run.source_envs else whole_cap
            own = own._replace(passes=min(own.passes, readout.size))  # a tiny split is noisy whatever is drawn
            case = Case(readout, network, _examples(run, (env, split)), temperature, own, patterns, seed)
            place = {"step": step, "env": env, "split": split, "role": run.role(env), "n": readout.size}
            whole = len(run.splits[env, split])
            due = run.due((env, split), selected=effort is not AT_CHECKPOINTS)
            rows.append(place | _columns(case, due, failures) | ({"split_n": whole} if whole > readout.size else {}))
            blocks += [
                place | {"measure": name, "blocks": list(parts), "values": list(parts.values())}
                for name, parts in case.blocks.items()
            ]
    return rows, blocks


def _columns(case: Case, measures: dict[str, Any], failures: list[str]) -> Row:
    if reason := case.readout.reason:
        nulls = dict.fromkeys(name for name in measures if name not in CLASS_SCORES)
        return nulls | {"reason": reason, "diverged": reason == DIVERGED}
    columns, reasons = dict[str, Any](), []
    for name, measure in measures.items():
        try:
            columns |= case.columns(name, measure)
            if not math.isfinite(columns.get(name, 0)):
                raise Unmeasurable(f"{name} is not finite.")
        except Exception as error:
            columns[name] = None
            reasons.append(str(error) if isinstance(error, Unmeasurable) else noted_failure(name, error, failures))
    return columns | ({"reason": " ".join(dict.fromkeys(reasons))} if reasons else {})


def _temperature(run: Run, readouts: dict[Key, Readout]) -> float:
    """No target plays a part in it."""
    samples = [sample for env in run.source_envs if (sample := readouts[env, "out"].sample)]
    if len(samples) < len(run.source_envs):
        raise NoTemperature("a source's out-split could not be read.")
    return fitted_temperature(*(np.concatenate([getattr(s, part) for s in samples]) for part in ("logits", "labels")))


def batch_size(run: Run) -> int:
    """One that needs no more memory than a training step did. Small inputs need little, whatever their batch."""
    if run.batch_dependent or large_batch(run.dataset.input_shape) > 4 * EVAL_BATCH:
        return run.eval_batch_size
    return max(1, run.hparams["batch_size"] * run.n_domains // SECOND_ORDER_COST)


def _examples(run: Run, key: Key) -> Examples:
    split, plain, size = run.splits[key], run.unaugmented(key), batch_size(run)

    def sample() -> Batches:
        batches = split.in_order(run.eval_batch_size, run.config.seed, run.settings.measure_samples)
        # Cut only now, since the augmentation is drawn by batch.
        parts = (zip(x.split(size), y.split(size), strict=True) for x, y, _ in batches)
        return [(x.to(run.device), y.to(run.device)) for pairs in parts for x, y in pairs]

    def inputs(batches: list[NDArray]) -> Iterable[Tensor]:
        return (x.to(run.device) for x, _ in plain.at(batches))

    batches = np.split(np.arange(len(split)), range(run.eval_batch_size, len(split), run.eval_batch_size))
    return Examples(sample, inputs, batches, not run.batch_dependent, size, plain is not split)
