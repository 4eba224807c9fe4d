"""What a combination records of each of its runs, and what that run's choice of a step costs the bounds."""

from pathlib import Path

import numpy as np

from domainbed_sharp.catalogues import get_catalogue
from domainbed_sharp.records.description import Member
from domainbed_sharp.records.fingerprints import digest
from domainbed_sharp.records.job import planned_checkpoints
from domainbed_sharp.records.warnings import WarningRecord
from domainbed_sharp.results.reading.run_data import RunData, is_index
from domainbed_sharp.state.weights import read_model_file
from domainbed_sharp.trained.combining.groups import kept_weights


def member_of(run: RunData) -> Member:
    """Its stamp changes if it is trained again, or gains or loses its weights."""
    path, step = kept_weights(run) or (Path(), 0)
    stamp = digest([run.steps.tolist(), run.validation.tolist(), run.seed, path.name, step])[:12]
    return Member(Path(run.path).name, stamp, step, _choices(run, path.name != "model.pkl"))


def _choices(run: RunData, selected: bool) -> int | None:
    catalogue, done = get_catalogue(run.description.engine), int(run.steps[-1]) + 1
    dataset = catalogue.dataset_class(run.slot.dataset)
    steps = max(done, run.args["steps"] if is_index(run.args["steps"]) else dataset.N_STEPS)
    planned = planned_checkpoints(run.args, dataset, steps)
    # A run that stopped early chose where to stop, among all the checkpoints that it could have had.
    checkpoints = max(planned, len(run.steps)) if selected or done < steps else 1
    averages = catalogue.recipe(run.slot.algorithm).candidates(run.hparams, steps)
    return averages and checkpoints * averages


def _diverged(run: RunData, path: Path, step: int) -> bool:
    """Weights can be finite and yet so large that the logits are not."""
    measured = dict(zip(run.measured.names, run.measured.values.T, strict=True))
    if "diverged" in measured and measured["diverged"][np.searchsorted(run.steps, step)]:
        return True
    return not all(tensor.isfinite().all() for tensor in read_model_file(path)["model_dict"].values())


def usable(runs: list[RunData]) -> tuple[dict[Path, RunData], list[WarningRecord]]:
    """The runs by their weights' file, with the best on the source out-splits first; and what to say of the others."""
    found, warnings = [], [warning for run in runs for warning in run.description.warnings]
    for run in runs:
        if not (kept := kept_weights(run)):
            cause = "Runs that kept no weights are left out of the combination."
            warnings.append(WarningRecord("members", cause, "Train them without --skip_model_save."))
        elif _diverged(run, *kept):
            cause = "Runs that diverged are left out of the combination."
            warnings.append(WarningRecord("members", cause, "Narrow the search if they are many."))
        else:
            found.append((run.validation[np.searchsorted(run.steps, kept[1])], kept[0], run))
            if kept[1] != run.steps[run.validation.argmax()]:
                cause = "Some members kept only their last weights, which stand in for those of their `iid` step."
                warnings.append(WarningRecord("members", cause, "Runs of `dbsharp train` keep both."))
    return {path: run for _, path, run in sorted(found, key=lambda each: -each[0])}, warnings
