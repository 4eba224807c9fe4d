"""Making room for a job in its folder. Only what that job itself wrote is removed."""

from itertools import count
from pathlib import Path

from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.results.grouping.comparability import changes
from domainbed_sharp.state.weights import read_model_file
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.warnings import listed


def check_own_folder(job: Job, before: Description) -> None:
    """Refuse a folder in which the job would remove, replace or add to a file that it did not write."""
    folder, other = job.folder, differences(before, job)
    if (other or not before.job) and (found := [*folder.records(), *folder.model_files()]):
        whose = f" of another run ({'; '.join(other)})" if other else ", which this job did not write"
        raise used(folder, listed(path.name for path in found) + whose)
    weights = job.typed.get("weights")
    if isinstance(weights, str) and Path(weights).expanduser().resolve() in map(Path.resolve, folder.model_files()):
        raise UserError(f"This run writes {weights} itself, so it cannot start from it. Move that file elsewhere.")


def differences(before: Description, job: Job) -> list[str]:
    if before.job is None:
        return []
    found = changes(before.config(before.job).trained, job.trained)
    found += changes({"the fork's flags": before.fork_flags}, {"the fork's flags": job.fork_flags})
    return found + [f"it was trained {flag}" for flag in before.execution.differences(job.execution)]


def used(folder: RunFolder, what: str) -> UserError:
    return UserError(f"{folder.path} already holds {what}. Choose another --output_dir, or move that folder away.")


def make_room(job: Job, resuming: bool) -> None:
    """Clear the job's own folder for another attempt. A user may have put a model there since the last one."""
    for path in job.folder.model_files():
        if not _is_of(job, path):
            warn(f"{path} may not be this run's, so it is now {set_aside(path, 'kept').name}.")
        elif not resuming:
            path.unlink()
    if not resuming:
        job.folder.clear_records()


def _is_of(job: Job, model: Path) -> bool:
    try:
        args = read_model_file(model)["args"]
        return job.with_args(args).identity == job.with_args(job.record_args).identity
    except (UserError, TypeError):
        return False


def set_aside(path: Path, reason: str) -> Path:
    """Give a file a name that no run writes."""
    names = (path.with_stem(f"{path.stem}_{reason}{number or ''}") for number in count())
    return path.rename(next(name for name in names if not name.exists()))
