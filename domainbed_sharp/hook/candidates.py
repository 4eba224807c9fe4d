"""Among how many models the source out-splits may have chosen a run's. The bounds that read them pay for it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from domainbed_sharp.algorithms.recipe import Recipe
from domainbed_sharp.job.config import RunConfig


class Candidates(NamedTuple):
    number: float
    complete: bool  # it is not if an averager does not count its own


def candidates(
    recipe: Recipe,
    config: RunConfig,
    hparams: Mapping[str, Any],
    dataset: Any,
    n_steps: int,
    n_records: int | None,
) -> Candidates:
    """The number of models that a run of `n_steps` could choose among. Without `n_records`, no rule chose the model."""
    steps, every = config.schedule(dataset)
    planned = max(n_steps, steps)
    checkpoints = 1 + math.ceil((planned - 1) / every)
    # A run that stopped early chose where to stop, among all the checkpoints that it could have had.
    chosen = max(checkpoints, n_records or 0) if n_records or n_steps < planned else 1
    averages = recipe.candidates(hparams, planned)
    return Candidates(chosen * (averages or 1), averages is not None)
