"""Continuing a sweep: matching jobs to the folders that are already there, whoever made them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_sharp.errors import UserError
from domainbed_sharp.records.execution import Execution
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import Job, identity
from domainbed_sharp.records.schema import NewerFormat
from domainbed_sharp.sweep.jobs import folder_name, in_folder
from domainbed_sharp.sweep.state import Sweep


def continued(jobs: list[Job], sweep: Sweep) -> list[Job]:
    """`jobs`, on the sweep's data path, each in the folder that an earlier launch gave it under any --data_dir."""
    manifest = sweep.manifest()
    recorded = {folder: _recorded(folder) for folder in sweep.runs()}
    earlier = {sweep.root: manifest.executed} | {folder.path: how for folder, (_, how) in recorded.items()}
    execution = jobs[0].execution.following(next(filter(None, earlier.values()), None))
    for where, how in earlier.items():
        check_same_execution(how, execution, where)
    jobs = [replace(job, execution=execution) for job in jobs]
    existing: dict[str, RunFolder] = {}
    spellings = set(manifest.data_dirs)
    for folder, (args, _) in recorded.items():
        if args is None:
            continue
        spellings.add(args.get("data_dir"))
        key = identity(args)
        if key not in existing or (folder.done.exists() and not existing[key].done.exists()):
            existing[key] = folder
    _check_same_folders(jobs, spellings, sweep.root)

    def place(job: Job) -> Job:
        if identity(job.args) in existing:
            return in_folder(job, existing[identity(job.args)].path)
        # A job that has not started yet is known by its name alone.
        for name in (folder_name(job.given | {"data_dir": spelling}) for spelling in sorted(spellings, key=str)):
            if name in manifest.jobs or (sweep.root / name).exists():
                return in_folder(job, sweep.root / name)
        return job

    return [place(job) for job in jobs] if spellings else jobs


def _recorded(folder: RunFolder) -> tuple[dict[str, Any] | None, Execution | None]:
    """A folder's train arguments and execution, as far as they can be read."""
    try:
        description = folder.read_description()
    except NewerFormat:
        raise
    except UserError:
        return (folder.first_record() or {}).get("args"), None
    args = description.job or (folder.first_record() or {}).get("args")
    return args, description.executed if args else None


def check_same_execution(earlier: Execution | None, now: Execution, where: Path) -> None:
    if earlier and (flags := earlier.differences(now)):
        brought = " (--loop native brings --fast with it)" * ("without --fast" in flags and now.loop == "native")
        raise UserError(
            f"{where} was trained {' and '.join(flags)}{brought}. "
            "Other settings give other numbers, so continue with those, or use another --output_dir."
        )


def _check_same_folders(jobs: list[Job], spellings: set[Any], root: Path) -> None:
    """For Folders, --data_dir is the dataset itself. It may have moved, but not be another one."""
    mine = next((job.args["data_dir"] for job in jobs if job.args["dataset"] == "Folders"), None)
    for other in spellings if mine else ():
        if other and Path(other).is_dir() and not Path(other).samefile(str(mine)):
            raise UserError(
                f"{root} holds runs on {other}, and Folders in {mine} would be taken for the same dataset. "
                "Use another --output_dir."
            )
