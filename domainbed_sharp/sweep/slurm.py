"""Job arrays on a Slurm cluster, through submitit."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import Any

import submitit

from domainbed_sharp.engines import get_engine
from domainbed_sharp.errors import UserError
from domainbed_sharp.records.job import Job
from domainbed_sharp.sweep import pool
from domainbed_sharp.sweep.launchers import run_in_pool
from domainbed_sharp.sweep.state import Sweep

MAX_TIMEOUTS = 1  # a run starts afresh, so one that outlasts its time limit would only do so again


class Task(submitit.helpers.Checkpointable):
    """Some runs, one after the other. Requeued after pre-emption, it skips those that are done."""

    def __call__(self, jobs: list[Job], checkout: str | None) -> None:
        if checkout:
            os.environ["DOMAINBED_PATH"] = checkout
        get_engine(jobs[0].engine)
        failures = run_in_pool(jobs, pool.local_slots(1))
        if failures:
            raise RuntimeError(f"{failures} runs failed. See `dbsharp sweep status`.")


def check_available() -> None:
    if not all(map(shutil.which, ("sbatch", "squeue", "scontrol"))):
        raise UserError("Slurm's sbatch is not on the PATH. Launch from a login node, or use another launcher.")


def array_limit() -> int:
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, check=False)
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", shown.stdout, re.MULTILINE)
    if found is None:
        raise UserError(f"Cannot read Slurm's configuration: {shown.stderr.strip()}. Is the cluster up?")
    return max(1, int(found[1]))


def submit(jobs: list[Job], sweep: Sweep, options: dict[str, Any], checkout: Any) -> int:
    """Queue the jobs that no other launcher has queued meanwhile, and return how many those are."""
    limit, per_task = array_limit(), options.get("runs_per_task", 1)
    # Slurm and submitit both read % in a path as a pattern.
    logs = sweep.private.resolve() / "slurm"
    if re.search(r"[%\\\n]", str(logs)):
        raise UserError(f"Slurm cannot keep its logs in {logs}. Choose an --output_dir without % or \\.")
    executor = submitit.SlurmExecutor(logs, MAX_TIMEOUTS, python=shlex.quote(sys.executable))
    renamed = {"minutes": "time", "cpus": "cpus_per_task", "gpus": "gpus_per_node"}
    renamed |= {"max_running": "array_parallelism"}
    given = {renamed.get(name, name): value for name, value in options.items() if name != "runs_per_task"}
    executor.update_parameters(**{"job_name": "dbsharp", "time": 24 * 60, "wckey": None} | given)
    executor.update_parameters(additional_parameters={"requeue": True})
    root = str(checkout.root) if checkout else None
    with sweep.editing() as manifest:
        states = sweep.states([job.folder for job in jobs])
        jobs = [job for job, state in zip(jobs, states, strict=True) if not state.queued]
        tasks = [jobs[start : start + per_task] for start in range(0, len(jobs), per_task)]
        for start in range(0, len(tasks), limit):
            array = tasks[start : start + limit]
            try:
                submitted = executor.map_array(Task(), array, [root] * len(array))
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"sbatch refused the jobs: {error}\nMend the spec's [slurm] table.") from None
            for task, handle in zip(array, submitted, strict=True):
                manifest["slurm"] |= {job.folder.path.name: handle.job_id for job in task}
            if "max_running" in options:
                # The cap holds within an array, so each waits for the one before.
                executor.update_parameters(dependency=f"afterany:{submitted[0].job_id.split('_')[0]}")
    return len(jobs)
