"""A pool of processes, each forked from a server that has imported torch and has never touched a GPU.

A worker has a process group of its own, so that its loaders end with it, and it ends when the launcher does,
however that dies. A signal to stop is passed on to the workers, which then have time to save.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.errors import Stopped
from domainbed_sharp.progress import progress
from domainbed_sharp.sweep import preload
from domainbed_sharp.sweep.worker import work
from domainbed_sharp.train.signals import deferred_stop

Task = Callable[[], Any]


@dataclass(frozen=True)
class Seat:
    threads: int
    gpus: str | None = None  # CUDA_VISIBLE_DEVICES


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return named[:count] if named else [str(index) for index in range(count)]


def slots(n_jobs: int, gpus: Sequence[str] = ()) -> list[Seat]:
    """`n_jobs` slots, on each of `gpus` if there are any, with the threads shared out."""
    places: list[Any] = list(gpus) or [None]
    threads = max(1, min(torch.get_num_threads(), n_cores() // (n_jobs * len(places))))
    return [Seat(threads, place) for _ in range(n_jobs) for place in places]


def local_slots(n_jobs: int) -> list[Seat]:
    gpus = visible_gpus()
    return slots(n_jobs, [",".join(gpus)] if gpus else [])


class _Worker:
    def __init__(self, slot: Seat, checkout: Path | None, reuse: bool) -> None:
        self.slot, self.fit = slot, False
        environment = dict(os.environ) | ({"DOMAINBED_PATH": str(checkout)} if checkout else {})
        # A fork's own modules may touch the GPU when they are imported, which the server must not.
        server = environment | {preload.VARIABLE: "domainbed" if checkout and slot.gpus is None else "standalone"}
        environment |= {} if slot.gpus is None else {"CUDA_VISIBLE_DEVICES": slot.gpus}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([preload.__name__])
        self.connection, theirs = context.Pipe()
        self.process: Any = context.Process(
            target=work, args=(theirs, slot.threads, environment, bool(checkout), reuse)
        )
        # With the main module hidden, since multiprocessing would run it again in the worker.
        with theirs, patch.dict(os.environ, server), patch.dict(sys.modules, __main__=ModuleType("__main__")):
            self.process.start()

    def give(self, task: Task) -> None:
        with suppress(ConnectionError):  # then it has died, which its outcome tells
            self.connection.send_bytes(cloudpickle.dumps(task))

    def outcome(self) -> tuple[Any, str | None] | str:
        """The task's outcome, or a text that says how far it is."""
        self.fit = False
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                if isinstance(message := self.connection.recv(), str):
                    return message
                result, error, self.fit = message
                return result, error
        self.process.join()
        if (code := self.process.exitcode) < 0:
            return None, f"Killed by {signal.Signals(-code).name}; it may have run out of memory."
        return None, f"Its process ended with status {code}."

    def end(self) -> None:
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self.connection.close()


def run_all(
    tasks: Sequence[Task], pool: Sequence[Seat], title: str, checkout: Path | None = None, reuse: bool = False
) -> Iterator[tuple[int, Any, str | None]]:
    """Yield (index, result, error) as each task ends, and show progress on standard error.

    Without a `title` it shows none. With `reuse` a worker takes one task after another, and keeps its GPU context,
    its data and its compiled code.
    """
    idle: list[_Worker] = []
    free, waiting = list(pool), list(enumerate(tasks))[::-1]
    busy: dict[_Worker, int] = {}
    told = False
    with (
        progress(desc=title, total=len(tasks), unit="run", miniters=0, disable=not title) as bar,
        deferred_stop() as stop,
    ):
        try:
            while busy or (waiting and not stop.number):
                while waiting and (idle or free) and not stop.number:
                    worker = idle.pop() if idle else _Worker(free.pop(0), checkout, reuse)
                    busy[worker], task = waiting.pop()
                    worker.give(task)
                if stop.number and not told:
                    told = True
                    bar.write("Stopping. Runs that can resume are being saved.", file=sys.stderr)
                    for worker in busy:
                        worker.process.terminate()
                ready = wait([end for w in busy for end in (w.connection, w.process.sentinel)], timeout=0.2)
                for worker in [w for w in busy if w.connection in ready or w.process.sentinel in ready]:
                    if isinstance(outcome := worker.outcome(), str):
                        bar.set_postfix_str(outcome, refresh=False)
                        bar.update(0)
                        continue
                    result, error = outcome
                    if worker.fit and waiting:
                        idle.append(worker)
                    else:
                        worker.end()
                        free.append(worker.slot)
                    index = busy.pop(worker)
                    if not (error and stop.number):
                        bar.update()
                        yield index, result, error
        finally:
            for worker in [*busy, *idle]:
                worker.end()
    if stop.number:
        raise Stopped(stop.number)
