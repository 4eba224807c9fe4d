"""Taking one job from whatever its folder holds to `done`."""

import errno
import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from domainbed_sharp.engines import get_engine
from domainbed_sharp.engines.checks import job_problems, unknown_hparams
from domainbed_sharp.engines.remeasure import remeasure
from domainbed_sharp.errors import RunFailed, UserError, describe, refuse, warn
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import Job, identity, parse_hparams


def train(job: Job) -> None:
    """`dbsharp train`: check the job, then run it."""
    engine, args = get_engine(job.engine), job.args
    refuse(job_problems(engine, job), "Cannot train")
    pairs = [(args["algorithm"], args["dataset"])]
    for message in unknown_hparams(engine, parse_hparams(args["hparams"]), pairs):
        warn(f"{message} It has no effect unless your own code reads it.")
    if not run_job(job):
        raise _used(job.folder, "a finished run")


def run_job(job: Job, launched: float | None = None) -> bool:
    """Do what is left of the job, and say whether anything was.

    A job that was started after the time `launched` and failed is another launcher's, and is not repeated.
    """
    folder = job.folder
    with folder.claim():
        before = folder.read_description()
        if before.get("error") and launched and before.get("started", 0) > launched:
            raise RunFailed(before["error"])
        ours = _same_job(before, job)
        if ours and before.get("stage") == "measuring" and folder.model.exists():
            _measure_again(job)
        elif ours and before.get("stage") == "complete" and not folder.done.exists():
            folder.mark_done()
        elif folder.done.exists():
            return False
        elif not ours and (folder.results.exists() or folder.model.exists()):
            raise _used(folder, "the records of another run")
        else:
            _train_afresh(job)
        error = folder.read_description().get("error")
    if error:
        kept = "DomainBed's records are kept."
        if folder.model.exists():
            kept = "The model and DomainBed's records are kept. Run the same command to measure again."
        raise RunFailed(f"Measuring failed in {folder.path}: {error}\n{kept}")
    return True


def _same_job(description: dict[str, Any], job: Job) -> bool:
    return (
        isinstance(description.get("job"), dict)
        and identity(description["job"]) == identity(job.args)
        and description.get("fork_flags") == list(job.fork_flags)
        and (description.get("engine"), description.get("fast")) == (job.engine, job.fast)
    )


def _train_afresh(job: Job) -> None:
    engine, folder = get_engine(job.engine), job.folder
    folder.clear_attempt()
    folder.describe(
        engine=job.engine,
        fast=job.fast,
        stage="training",
        error=None,
        started=time.time(),
        job=job.args,
        fork_flags=job.fork_flags,
        hook=asdict(job.settings),
        **engine.provenance(),
    )
    try:
        engine.train(job)
    except Exception as error:
        with suppress(OSError):  # on a full disk the first error is the one to tell
            folder.describe(error=describe(error))
        if isinstance(error, RuntimeError) and shutil.disk_usage(folder.path).free < 2**20:
            # That is how torch.save reports it.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.path)) from error
        raise


def _measure_again(job: Job) -> None:
    folder = job.folder
    folder.describe(started=time.time(), error=None)
    try:
        remeasure(folder, job.settings, job.args["data_dir"])
    except Exception as error:
        folder.describe(error=describe(error))
    if not folder.done.exists():
        folder.mark_done()


def _used(folder: RunFolder, what: str) -> UserError:
    return UserError(
        f"{folder.path} already holds {what}, and a second run would be mixed into it. "
        "Choose another --output_dir, or delete that folder."
    )
