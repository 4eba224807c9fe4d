"""The warnings that one run's files give cause for, whatever else the sweep holds."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.job.corrections import CORRECTIONS
from domainbed_sharp.results.reading.run_data import Measured
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.warnings import WarningRecord


def diverged_steps(records: list[Row], held_out: NDArray) -> NDArray:
    """Find them without the hook's measures, by a loss of NaN and accuracies that stand still."""
    lost = np.array([isinstance(loss := row.get("loss"), float) and not math.isfinite(loss) for row in records])
    lost &= (held_out == held_out[-1]).all(1)
    return lost & (lost[-2:].sum() == 2)


def run_warnings(
    folder: RunFolder, description: Description, measured: Measured, diverged: NDArray
) -> Iterator[WarningRecord]:
    yield from uncorrected_warnings(description)
    if diverged.any():
        cause = "Some runs diverged: their outputs stopped being finite, so only their earlier checkpoints are models."
        yield WarningRecord("diverged", cause, "Lower the learning rate, or narrow the search if they are many.")
    for name, size in measured.samples.items():
        if size and size < (needed := measured.quantities[name].min_samples):
            cause = f"{name} was taken on {size} examples of each environment, which is too few for a stable value."
            mend = f"Run `dbsharp measure --overwrite --measure_samples {needed}`, or more."
            yield WarningRecord("few_samples", cause, mend)
    if folder.has_other_weights(description):
        cause = "Some measures and bounds are out of date: model.pkl has changed since they were taken."
        yield WarningRecord("outdated", cause, "Run `dbsharp measure` again.")


def uncorrected_warnings(description: Description) -> Iterator[WarningRecord]:
    mend = "They share no row with new runs. Train them again with `sweep launch --rerun ALGORITHM`."
    for name in filter(CORRECTIONS.__contains__, description.execution.uncorrected):
        cause = f"An earlier release trained some runs, perhaps with a fault: {CORRECTIONS[name].fault}."
        yield WarningRecord("uncorrected", cause, mend)
