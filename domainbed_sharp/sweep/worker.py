"""What runs inside a process of the pool."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from threadpoolctl import threadpool_limits

from domainbed_sharp.errors import Stopped, describe
from domainbed_sharp.train.signals import STOP_SIGNALS


def work(connection: Connection, threads: int, environment: dict[str, str]) -> NoReturn:
    """Receive a task, and answer with its result and its error."""
    os.setpgid(0, 0)  # so that its loaders can be ended with it
    threading.Thread(target=_follow_launcher, daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)  # a run keeps its own out.txt and err.txt
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for the loaders, as in a plain run
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    outcome: tuple[Any, str | None]
    try:
        outcome = connection.recv()(), None
    except (Exception, Stopped) as error:
        outcome = None, describe(error)
    connection.send(outcome)
    os._exit(0)


def _follow_launcher() -> None:
    launcher: Any = multiprocessing.parent_process()
    launcher.join()
    os.killpg(0, signal.SIGKILL)
