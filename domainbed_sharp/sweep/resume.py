"""Continuing a sweep: matching jobs to the folders that are already there, whoever made them."""

from pathlib import Path
from typing import Any

from domainbed_sharp.errors import UserError
from domainbed_sharp.records.folder import NewerFormat, RunFolder
from domainbed_sharp.records.job import Job, identity
from domainbed_sharp.sweep.jobs import folder_name, in_folder
from domainbed_sharp.sweep.state import Sweep


def resumed(jobs: list[Job], sweep: Sweep) -> list[Job]:
    """`jobs`, each in the folder that an earlier launch gave it under any spelling of --data_dir."""
    manifest, first = sweep.manifest(), jobs[0]
    check_same_mode(manifest, first, sweep.root)
    existing: dict[str, RunFolder] = {}
    spellings = set(manifest.get("data_dirs", []))
    for folder in sweep.runs():
        args = _recorded_args(folder, first)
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
            if name in manifest["jobs"] or (sweep.root / name).exists():
                return in_folder(job, sweep.root / name)
        return job

    return [place(job) for job in jobs] if spellings else jobs


def _recorded_args(folder: RunFolder, job: Job) -> dict[str, Any] | None:
    try:
        description = folder.read_description()
    except NewerFormat:
        raise
    except UserError:
        description = {}
    args = description.get("job") or (folder.first_record() or {}).get("args")
    if args and (description or not folder.description.exists()):
        check_same_mode({"engine": "domainbed", "fast": False} | description, job, folder.path)
    return args


def check_same_mode(recorded: dict[str, Any], job: Job, where: Path) -> None:
    engine, fast = recorded.get("engine", job.engine), recorded.get("fast", job.fast)
    if (engine, fast) != (job.engine, job.fast):
        raise UserError(
            f"{where} was trained with --engine {engine} and {'with' if fast else 'without'} --fast. "
            "Other settings draw other batches, so continue with those, or use another --output_dir."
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
