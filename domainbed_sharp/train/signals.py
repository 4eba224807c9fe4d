"""Signals that ask for a stop, put off until the work can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

# Schedulers announce a time limit with SIGUSR1 or SIGUSR2.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class StopRequest:
    number: int | None = None

    def receive(self, number: int, frame: Any) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.number = self.number or number


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    request = StopRequest()
    with ExitStack() as stack:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, before)
                signal.signal(number, request.receive)
        yield request
