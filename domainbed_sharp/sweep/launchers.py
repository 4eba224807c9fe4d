"""Launchers that run jobs on this machine, or hand their commands to a launcher of the user's fork."""

import shlex
import sys
import time
from functools import partial
from typing import Any

from tqdm import tqdm

from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.errors import UserError
from domainbed_sharp.host import get_catalogue
from domainbed_sharp.state.devices import check_driver
from domainbed_sharp.store.folder import Left
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.locks import Busy
from domainbed_sharp.sweep import pool
from domainbed_sharp.sweep.cutting import Search
from domainbed_sharp.train.runner import record_crash, run_job

SMALL_RUNS_PER_GPU = 8  # at most, and no more than there are cores to feed them


def command(job: Job, checkout: Any = None) -> str:
    """The job as a quoted shell command, which is what DomainBed's launchers take."""
    place = ["env", f"DOMAINBED_PATH={checkout.root}"] if checkout else []
    return shlex.join([*place, sys.executable, "-m", "domainbed_sharp.scripts.train", *job.flags()])


def _small(job: Job) -> bool:
    """Whether a run leaves most of a GPU idle."""
    hparams = get_catalogue(job.execution.engine).hparams(job)
    digits = "MNIST" in job.dataset and hparams.get("backbone") in ("mlp", "cnn")
    cached = hparams.get("tune") == "head" and not hparams.get("data_augmentation")
    return job.execution.own_loaders and (digits or cached or bool(hparams.get("frozen_features")))


def _per_gpu(jobs: list[Job], n_gpus: int) -> int:
    kinds = {(job.dataset, job.hparams): job for job in jobs}
    return max(1, min(SMALL_RUNS_PER_GPU, n_cores() // n_gpus)) if all(map(_small, kinds.values())) else 1


def local_slots(jobs: list[Job], n_jobs: int | None) -> list[pool.Seat]:
    """The default is a run for each core, but one at a time with DomainBed's many loader processes."""
    check_driver()
    if pool.visible_gpus():
        return pool.local_slots(n_jobs or _per_gpu(jobs, 1))
    return pool.local_slots(n_jobs or (n_cores() if jobs[0].execution.own_loaders else 1))


def gpu_slots(jobs: list[Job], n_jobs: int | None) -> list[pool.Seat]:
    check_driver()
    gpus = pool.visible_gpus()
    if not gpus:
        raise UserError("multi_gpu found no GPU. Check CUDA_VISIBLE_DEVICES, or use --command_launcher local.")
    return pool.slots(n_jobs or _per_gpu(jobs, len(gpus)), gpus)


def run_in_pool(jobs: list[Job], slots: list[pool.Seat], launched: float | None = None) -> int:
    """Run the jobs, report each failure as it comes, and return how many there were."""
    failures = 0
    tasks = [partial(_attempt, job, launched or time.time()) for job in jobs]
    catalogue = get_catalogue(jobs[0].execution.engine)
    # A fork's script may change anything in its process, so it gets a new one each time.
    checkout, reuse = catalogue.checkout, catalogue.loop(jobs[0]) == "native"
    for index, _, error in pool.run_all(tasks, slots, "training", checkout and checkout.root, reuse):
        if error:
            failures += 1
            record_crash(jobs[index], error)
            tqdm.write(f"failed: {jobs[index]} in {jobs[index].folder.path}\n  {error}", file=sys.stderr)
    return failures


def run_with_cut(searches: list[Search], slots: list[pool.Seat], launched: float) -> int:
    first = [job for search in searches for job in search.before_the_cut()]
    failures = run_in_pool(first, slots, launched) if first else 0
    kept = [job for search in searches for job in search.decide() if job.folder.left() is not Left.NOTHING]
    return failures + (run_in_pool(kept, slots, launched) if kept else 0)


def _attempt(job: Job, launched: float) -> None:
    try:
        run_job(job, launched)
    except Busy:
        return  # another launcher has it
