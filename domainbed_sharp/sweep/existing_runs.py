"""Continuing a sweep: matching jobs to the folders that are already there, whoever made them."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from domainbed_sharp.data.fingerprints import class_names, data_fingerprint
from domainbed_sharp.data.folders import Folders
from domainbed_sharp.errors import UserError
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.schema import FORMAT, NewerFormat
from domainbed_sharp.sweep.jobs import folder_name, in_folder
from domainbed_sharp.sweep.state import Sweep


@dataclass(frozen=True)
class Existing:
    folder: RunFolder
    config: RunConfig
    description: Description
    damaged: bool  # then its execution is unknown


def existing_runs(sweep: Sweep) -> list[Existing]:
    found = []
    for folder in sweep.runs():
        try:
            description, damaged = folder.read_description(), False
        except NewerFormat:
            raise
        except UserError:
            description, damaged = Description(FORMAT), True
        if args := description.job or (folder.first_record() or {}).get("args"):
            found.append(Existing(folder, description.config(args), description, damaged))
    return found


def resolved_identity(config: RunConfig, catalogue: Catalogue, alone: bool = False) -> str:
    """The job's `identity`, but also equal where a flag or a hyper-parameter is spelt out at its default.

    Draw 0 takes every default. So `alone`, apart from its search, it is also equal where a searched one is spelt out.
    """
    typed, (steps, every) = config.typed, config.schedule(catalogue.dataset_class(config.dataset))
    usual = _defaults(catalogue, config.algorithm, config.dataset, alone and not config.hparams_seed) if typed else {}
    unusual = {name: value for name, value in typed.items() if name not in usual or usual[name] != value}
    return config.with_(steps=steps, checkpoint_freq=every, hparams=json.dumps(unusual)).identity


@cache
def _defaults(catalogue: Catalogue, algorithm: str, dataset: str, also_searched: bool) -> dict[str, Any]:
    left_out = () if also_searched else catalogue.search(algorithm, dataset)
    return {k: v for k, v in catalogue.registry_hparams(algorithm, dataset, None).items() if k not in left_out}


def continued(jobs: list[Job], sweep: Sweep, existing: list[Existing], catalogue: Catalogue) -> list[Job]:
    """`jobs`, each in the folder that an earlier launch gave it under any --data_dir."""
    launched = sweep.launched()
    check_same_execution(launched.execution, jobs[0].execution, sweep.root)
    for run in (run for run in existing if not run.damaged):
        check_same_execution(run.config.execution, jobs[0].execution, run.folder.path)
    spellings = {*launched.data_dirs, *(run.config.data_dir for run in existing)}
    _check_same_folders(jobs, spellings, sweep.root)
    pairs = {(job.dataset, job.algorithm) for job in jobs}
    ours = [run for run in existing if (run.config.dataset, run.config.algorithm) in pairs]
    finished = [run for run in ours if run.folder.done.exists()]
    exact = {run.config.identity: run.folder.path for run in ours + finished}
    claimed = {exact.get(job.identity) for job in jobs} if exact else set()
    spare = defaultdict(list)
    for run in (run for run in finished if run.folder.path not in claimed):
        spare[resolved_identity(run.config, catalogue, alone=True)].append(run)
    searches = {_search(each) for each in (*jobs, *(run.config for run in ours)) if each.hparams_seed}

    def alike(job: Job) -> Path | None:
        """A run stands in one row, so it cannot be the first draw of two searches."""
        for run in (runs := spare[resolved_identity(job, catalogue, alone=True)] if spare else []):
            both = {_search(run.config), _search(job)} <= searches
            if not both or resolved_identity(run.config, catalogue) == resolved_identity(job, catalogue):
                runs.remove(run)
                return run.folder.path
        return None

    def place(job: Job) -> Job:
        if path := exact.get(job.identity) or alike(job):
            return in_folder(job, path)
        # A job that has not started yet is known by its name alone.
        for name in (folder_name(job.with_(data_dir=spelling)) for spelling in sorted(spellings, key=str)):
            if name in launched.runs or (sweep.root / name).exists():
                return in_folder(job, sweep.root / name)
        return job

    return [place(job) for job in jobs] if spellings else jobs


def _search(config: RunConfig) -> tuple[str, str, str | None]:
    return config.dataset, config.algorithm, config.hparams


def check_same_execution(earlier: Execution | None, now: Execution, where: Path) -> None:
    if earlier and (flags := earlier.differences(now)):
        brought = " (--loop native brings --fast with it)" * ("without --fast" in flags and now.loop == "native")
        raise UserError(
            f"{where} was trained {' and '.join(flags)}{brought}. "
            "Other settings give other numbers, so continue with those, or use another --output_dir."
        )


def _check_same_folders(jobs: list[Job], spellings: set[str | None], root: Path) -> None:
    """For Folders, --data_dir is the dataset itself. It may have moved or been copied, but not be another one."""
    mine = next((job.data_dir for job in jobs if job.dataset == "Folders"), None)
    for other in spellings if mine else ():
        if (
            other
            and Path(other).is_dir()
            and not Path(other).samefile(str(mine))
            and _fingerprint(other) != _fingerprint(mine)
        ):
            raise UserError(
                f"{root} holds runs on {other}, and Folders in {mine} has other pictures. Use another --output_dir."
            )


def _fingerprint(data_dir: str | None) -> object:
    with suppress(UserError):  # it may be the --data_dir of the sweep's other datasets
        dataset = Folders(data_dir, [], {"data_augmentation": False})
        return dataset.ENVIRONMENTS, class_names(dataset), data_fingerprint(dataset)
    return None
