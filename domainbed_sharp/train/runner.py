"""Taking one job from whatever its folder holds to `done`."""

import errno
import linecache
import os
import shutil
import time
import warnings as python_warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from domainbed_sharp import __version__
from domainbed_sharp.data.placement import explaining_memory
from domainbed_sharp.errors import RunFailed, UserError, describe, refuse, warn
from domainbed_sharp.host import get_catalogue
from domainbed_sharp.host.checks import data_problems, job_problems, quoted_switches, unknown_hparams
from domainbed_sharp.host.idle import idle_warnings
from domainbed_sharp.job.corrections import LATEST
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.results.reading.runs import warnings_of
from domainbed_sharp.state.devices import check_driver
from domainbed_sharp.store import warnings
from domainbed_sharp.store.description import Description, Stage
from domainbed_sharp.store.folder import Left
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.locks import Busy
from domainbed_sharp.train.attempt import Attempt
from domainbed_sharp.train.clearing import check_own_folder, differences, make_room, set_aside, used
from domainbed_sharp.train.native import NativeLoop
from domainbed_sharp.train.script import ScriptLoop
from domainbed_sharp.train.trackers import tracker_problems
from domainbed_sharp.trained.measuring import remeasure


def train(job: Job) -> None:
    """`dbsharp train`: check the job, then run it."""
    catalogue = get_catalogue(job.execution.engine)
    with suppress(UserError):  # which is among the problems below
        job = catalogue.as_trained(job)
    refuse(
        [*job_problems(catalogue, job), *data_problems(catalogue, job, job.output_dir), *tracker_problems(job.log)],
        "Cannot train",
    )
    unknown = unknown_hparams(catalogue, job.typed, [(job.algorithm, job.dataset)])
    for message in unknown:
        warn(f"{message} It has no effect unless your own code reads it.")
    warnings.show(idle_warnings(catalogue, [job], "Cannot train"))
    for message in quoted_switches(job.typed):
        warn(message)
    if not run_job(job):
        raise used(job.folder, "a finished run")
    warnings.show(warnings_of(job.folder))


def is_of_another_release(description: Description) -> bool:
    return description.versions.get("domainbed_sharp", __version__) != __version__


def run_job(job: Job, launched: float | None = None) -> bool:
    """Do what is left of the job, and say whether anything was.

    A job that was started after the time `launched` and failed is another launcher's, and is not repeated.
    """
    folder, error = job.folder, None
    with folder.claim(), warnings.listening(folder.keep_warning):
        before = folder.read_description()
        if before.error and launched and before.started > launched:
            raise RunFailed(before.error)
        if job.pause_at and _is_paused(job, before):
            return False
        left = folder.left(before)
        if left is Left.NOTHING or (folder.done.exists() and differences(before, job)):
            return False
        check_own_folder(job, before)
        match left:
            case Left.MARKING_DONE:
                folder.mark_done()
            case Left.MEASURING:
                error = _measure_again(job)
            case Left.RESUMING if is_of_another_release(before):
                aside = set_aside(folder.state, "of_another_release")
                warn(f"Another release saved this run, so it is trained from the start. Its state is now {aside}.")
                error = _train(job, resuming=False)
            case _:
                error = _train(job, resuming=left is Left.RESUMING)
    if error:
        kept = "DomainBed's records are kept."
        if folder.model.exists():
            kept = "The model and DomainBed's records are kept. Run the same command to measure again."
        raise RunFailed(f"Measuring failed in {folder.path}: {error}\n{kept}")
    return True


def _is_paused(job: Job, before: Description) -> bool:
    """Whether a requeued task, or another launcher, has taken the run to its pause already."""
    return before.paused_at == job.pause_at and job.folder.state.exists()


def _named(job: Job, execution: Execution) -> dict[str, Any]:
    """The fields of run.json that say whose folder it is."""
    fields = {"engine": execution.engine, "fast": execution.fast, "execution": execution, "started": time.time()}
    return fields | {"job": job.args, "fork_flags": job.fork_flags, "revision": LATEST}


def record_crash(job: Job, error: str, even_if_begun: bool = False) -> None:
    """Record the failure of a job that could not say so itself, and would otherwise seem to be waiting."""
    folder = job.folder
    with suppress(Busy, OSError), folder.claim():
        if folder.was_claimed():
            folder.advance(Stage.TRAINING, error, **_named(job, job.execution))
        elif even_if_begun and not folder.done.exists() and folder.read_description().job:
            folder.describe(error=error)


def _train(job: Job, resuming: bool) -> str | None:
    """Returns why measuring failed, if it did."""
    catalogue, folder = get_catalogue(job.execution.engine), job.folder
    attempt = Attempt(job, catalogue)
    if resuming and attempt.execution.loop != "native":
        raise UserError(
            f"{folder.path} holds a saved run of the native loop, and this command would start your train.py afresh. "
            f"Add --loop native to resume it, or delete {folder.state}."
        )
    make_room(attempt.job, resuming)
    if resuming:
        folder.advance(Stage.TRAINING, started=time.time(), cut=None)
    else:
        folder.advance(
            Stage.TRAINING,
            **_named(job, attempt.execution),
            hook=job.settings,
            search=catalogue.search(job.algorithm, job.dataset, job.typed),
            **catalogue.provenance(),
        )
    try:
        with attempt, _keeping_python_warnings(catalogue.checkout), _explaining_batches_of_one(), explaining_memory():
            check_driver()
            (NativeLoop if attempt.execution.loop == "native" else ScriptLoop)(attempt).run()
    except Exception as error:
        with suppress(OSError):  # on a full disk the first error is the one to tell
            folder.describe(error=describe(error))
        if isinstance(error, RuntimeError) and shutil.disk_usage(folder.path).free < 2**20:
            # That is how torch.save reports it.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.path)) from error
        raise
    return attempt.error


@contextmanager
def _explaining_batches_of_one() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "BatchNorm met a batch of one example, from which it cannot take a variance. Raise batch_size, or if it "
            "is the network's own, set freeze_bn to true."
        ) from error


@contextmanager
def _keeping_python_warnings(checkout: Any) -> Iterator[None]:
    """Keep the warnings that the checkout's code gives itself. What libraries say of it stays in err.txt."""
    show = python_warnings.showwarning

    def keep(message: Any, category: type[Warning], filename: str, lineno: int, *more: Any) -> None:
        if checkout and Path(filename).is_relative_to(checkout.root) and "warn(" in linecache.getline(filename, lineno):
            warnings.give("checkout", f"{Path(filename).name}, line {lineno}, warns: {message!s:.500}")
        else:
            show(message, category, filename, lineno, *more)

    with python_warnings.catch_warnings():
        python_warnings.showwarning = keep  # type: ignore[assignment]
        yield


def _measure_again(job: Job) -> str | None:
    folder, failure = job.folder, None
    folder.advance(Stage.MEASURING, started=time.time())
    try:
        own = job.typed.get("backbone", False)  # the folder may be a colleague's, whose model.pkl names other code
        remeasure(folder, job.settings, job.data_dir, trusted=job.trust_code or own)
    except Exception as error:
        failure = describe(error)
        folder.advance(Stage.MEASURING, failure)
    if not folder.done.exists():
        folder.mark_done()
    return failure
