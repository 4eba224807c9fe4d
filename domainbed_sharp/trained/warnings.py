"""The warnings on some finished runs, for the commands that take runs and not a sweep."""

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis.checkpoint_warnings import unsound_models
from domainbed_sharp.results.analysis.frame import read_results
from domainbed_sharp.store.fingerprints import what_was_edited
from domainbed_sharp.store.warnings import WarningRecord, summed
from domainbed_sharp.trained.run import TrainedRun

_OF_A_WHOLE_SWEEP = ("missing", "seed", "repeated", "not_reported")


def warnings_on(runs: list[TrainedRun]) -> list[WarningRecord]:
    """The warnings that a table of these runs would give, and one if the code that now runs them has been edited."""
    try:
        results = read_results([run.folder.path for run in runs], include_unfinished=True)
    except UserError:  # their records are gone
        found = [warning for run in runs for warning in run.description.warnings]
    else:
        frame, found = results.checkpoints, [each for each in results.warnings if each.kind not in _OF_A_WHOLE_SWEEP]
        for run in runs:
            found += unsound_models(frame[(frame["run"] == str(run.folder.path)) & (frame["step"] == run.step)])
    for run in runs:
        if change := what_was_edited(run.description.inputs, run.catalogue.code_fingerprints(run.config)):
            cause = f"The code has been edited since {run.folder.path} was trained: {change}."
            found.append(WarningRecord("code", cause, "If the edit changes its predictions or its inputs, undo it."))
    return summed(found)
