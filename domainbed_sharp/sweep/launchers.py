"""Launchers that run jobs on this machine, or hand their commands to a launcher of the user's fork."""

import shlex
import sys
import time
from functools import partial
from typing import Any

from tqdm import tqdm

from domainbed_sharp.catalogues import get_catalogue
from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.errors import UserError
from domainbed_sharp.records.job import Job
from domainbed_sharp.records.locks import Busy
from domainbed_sharp.sweep import pool
from domainbed_sharp.sweep.runner import run_job


def command(job: Job, checkout: Any = None) -> str:
    """The job as a quoted shell command, which is what DomainBed's launchers take."""
    place = ["env", f"DOMAINBED_PATH={checkout.root}"] if checkout else []
    return shlex.join([*place, sys.executable, "-m", "domainbed_sharp.scripts.train", *job.flags()])


def local_slots(job: Job, n_jobs: int | None) -> list[pool.Slot]:
    """By default a run for each core, but one at a time on a GPU or with DomainBed's many loader processes."""
    light = job.execution.own_loaders and not pool.visible_gpus()
    return pool.local_slots(n_jobs or (n_cores() if light else 1))


def gpu_slots(n_jobs: int | None) -> list[pool.Slot]:
    gpus = pool.visible_gpus()
    if not gpus:
        raise UserError("multi_gpu found no GPU. Check CUDA_VISIBLE_DEVICES, or use --command_launcher local.")
    return pool.slots(n_jobs or 1, gpus)


def run_in_pool(jobs: list[Job], slots: list[pool.Slot], launched: float | None = None) -> int:
    """Run the jobs, report each failure as it comes, and return how many there were."""
    failures = 0
    tasks = [partial(_attempt, job, launched or time.time()) for job in jobs]
    checkout = get_catalogue(jobs[0].execution.engine).checkout
    for index, _, error in pool.run_all(tasks, slots, "training", checkout and checkout.root):
        if error:
            failures += 1
            tqdm.write(f"failed: {jobs[index]} in {jobs[index].folder.path}\n  {error}", file=sys.stderr)
    return failures


def _attempt(job: Job, launched: float) -> None:
    try:
        run_job(job, launched)
    except Busy:
        return  # another launcher has it
