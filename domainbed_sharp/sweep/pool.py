"""A pool of processes, each forked from one that has already imported torch.

Every task gets a process of its own, so it inherits no state from an earlier one, and a process group of
its own, so that its loaders end with it. A task also ends when the launcher does, however that dies.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.errors import describe

Task = Callable[[], Any]


@dataclass(frozen=True)
class Slot:
    threads: int
    gpus: str | None = None  # CUDA_VISIBLE_DEVICES


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return named[:count] if named else [str(index) for index in range(count)]


def slots(n_jobs: int, gpus: Sequence[str] = ()) -> list[Slot]:
    """`n_jobs` slots, on each of `gpus` if there are any, with the threads shared out."""
    places: list[Any] = list(gpus) or [None]
    threads = max(1, min(torch.get_num_threads(), n_cores() // (n_jobs * len(places))))
    return [Slot(threads, place) for _ in range(n_jobs) for place in places]


def local_slots(n_jobs: int) -> list[Slot]:
    gpus = visible_gpus()
    return slots(n_jobs, [",".join(gpus)] if gpus else [])


@dataclass
class _Running:
    index: int
    slot: Slot
    pipe: int  # brings the outcome, also when the disk is full
    received: bytes = b""

    def receive(self) -> None:
        with suppress(BlockingIOError):
            while chunk := os.read(self.pipe, 2**16):
                self.received += chunk


def run_all(tasks: Sequence[Task], pool: Sequence[Slot], title: str) -> Iterator[tuple[int, Any, str | None]]:
    """Yield (index, result, error) as each task ends, and show progress on standard error."""
    _preload()
    free, waiting = list(pool), list(enumerate(tasks))[::-1]
    running: dict[int, _Running] = {}
    lifeline, held = os.pipe()
    tqdm.monitor_interval = 0  # no thread in a process that forks
    interval = 0.1 if sys.stderr.isatty() else 10
    progress = tqdm(desc=title, total=len(tasks), unit="run", mininterval=interval, smoothing=0)
    try:
        while waiting or running:
            while waiting and free:
                (index, task), slot = waiting.pop(), free.pop(0)
                pipe, report = os.pipe()
                pid = os.fork()
                if pid == 0:
                    _child(task, slot, report, lifeline, held)
                os.close(report)
                os.set_blocking(pipe, False)
                running[pid] = _Running(index, slot, pipe)
            time.sleep(0.02)
            for pid, process in list(running.items()):
                ended, status = os.waitpid(pid, os.WNOHANG)
                process.receive()
                if ended:
                    _kill_group(pid)
                    os.close(running.pop(pid).pipe)
                    free.append(process.slot)
                    progress.update()
                    yield process.index, *_outcome(process.received, status)
    finally:
        progress.close()
        os.close(held)
        os.close(lifeline)
        for pid, process in running.items():
            _kill_group(pid)
            os.waitpid(pid, 0)
            os.close(process.pipe)


def _preload() -> None:
    """What every run would otherwise import for itself, at a second or two each."""
    import sklearn.linear_model  # noqa: F401
    import torch._dynamo  # noqa: F401


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _outcome(received: bytes, status: int) -> tuple[Any, str | None]:
    code = os.waitstatus_to_exitcode(status)
    if code == 0 and received:
        return pickle.loads(received)
    if code < 0:
        return None, f"Killed by {signal.Signals(-code).name}; it may have run out of memory."
    return None, f"Its process ended with status {code}."


def _child(task: Task, slot: Slot, report: int, lifeline: int, held: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.close(held)
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)  # a scheduler's handlers belong to the parent
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)  # a run keeps its own out.txt and err.txt
        if slot.gpus is None:
            _work(task, slot.threads, report, lifeline)
        # CUDA does not survive a fork, so a GPU task gets a new interpreter.
        for descriptor in (report, lifeline):
            os.set_inheritable(descriptor, True)
        command = [sys.executable, "-m", __name__, pickle.dumps((task, slot.threads, report, lifeline)).hex()]
        os.execve(sys.executable, command, os.environ | {"CUDA_VISIBLE_DEVICES": slot.gpus})
    finally:
        os._exit(1)


def _work(task: Task, threads: int, report: int, lifeline: int) -> NoReturn:
    def follow_launcher() -> None:
        os.read(lifeline, 1)  # returns once the launcher's end is closed
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_launcher, daemon=True).start()
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    outcome: tuple[Any, str | None]
    try:
        outcome = task(), None
    except Exception as error:
        outcome = None, describe(error)
    with open(report, "wb") as pipe:
        pickle.dump(outcome, pipe)
    os._exit(0)


if __name__ == "__main__":
    _work(*pickle.loads(bytes.fromhex(sys.argv[1])))
