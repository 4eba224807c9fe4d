"""The opt-in measures, which take passes of their own over a sample of each environment."""

import math
from collections.abc import Mapping
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.errors import noted_failure
from domainbed_sharp.hook.run import Run
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.measures.measure import Predictor, matching_parameters, mean_loss, used_parameters
from domainbed_sharp.records.files import Row
from domainbed_sharp.state.isolation import (
    evaluating,
    forked_generators,
    preserved_weights,
    uncompiled,
    without_autocast,
)


def requested_measures(run: Run, env: int, failures: list[str]) -> Row:
    """Columns for the row of `env`'s in-split: NAME, NAME_n, and NAME_stderr where there is one.

    A measure that fails is null, and is added to `failures`. The others are not affected.
    """
    settings, seed = run.settings, run.args["seed"]
    if not settings.measures:
        return {}
    algorithm = predictor_of(run.algorithm)
    model = Predictor(algorithm)
    sample = run.splits[env, "in"].in_order(run.eval_batch_size, seed, settings.measure_samples)
    batches = [(x.to(run.device), y.to(run.device)) for x, y, _ in sample]
    columns: Row = {}
    # The fused attention kernels have no second derivative.
    with evaluating(algorithm), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), uncompiled(), without_autocast():
        if not math.isfinite(mean_loss(model, batches)):
            diverged = {"reason": "The model diverged: its loss is not finite.", "diverged": True}
            return dict.fromkeys(settings.measures) | diverged
        params = cache(
            lambda: used_parameters(model, matching_parameters(algorithm, settings.measure_params), batches[0][0])
        )
        for name in settings.measures:
            columns |= {name: None, f"{name}_n": sum(len(y) for _, y in batches)}
            try:
                with forked_generators(seed), preserved_weights(params()):
                    result = MEASURES[name]()(model, params(), batches)
                parts = result if isinstance(result, Mapping) else {"value": result}
                columns |= {name if part == "value" else f"{name}_{part}": float(v) for part, v in parts.items()}
                if not math.isfinite(columns[name]):
                    columns["reason"] = f"{name} is not finite."
            except Exception as error:
                columns["reason"] = noted_failure(name, error, failures)
    return columns
