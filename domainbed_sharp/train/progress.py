"""How far a run is: a bar on a terminal, plain lines in a log, and `progress` in run.json."""

import math
import sys
import time
from dataclasses import dataclass
from statistics import fmean

from tqdm import tqdm

from domainbed_sharp.store.description import Progress
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.folder import RunFolder

REPORT_SECONDS = 30  # between two lines of a log, where checkpoints are further apart than that


@dataclass
class Clock:
    """The time spent on steps and on evaluations, over all of a run's attempts."""

    steps: int
    checkpoint_freq: int
    done: int = 0
    saved: int = 0
    evaluations: int = 0
    training: float = 0.0
    evaluating: float = 0.0

    def start(self) -> None:
        self._since = time.monotonic()

    def _lap(self) -> float:
        before, self._since = self._since, time.monotonic()
        return self._since - before

    def stepped(self, done: int) -> None:
        self.done = done
        self.training += self._lap()

    def evaluated(self) -> None:
        self.evaluations += 1
        self.evaluating += self._lap()

    def progress(self) -> Progress:
        rate = self.training / max(1, self.done) + self.evaluating / max(1, self.evaluations) / self.checkpoint_freq
        return Progress(self.done, self.steps, round(self.training + self.evaluating, 3), rate, self.saved)

    def time_left(self) -> str:
        return tqdm.format_interval(math.ceil(self.progress().seconds_per_step * max(0, self.steps - self.done)))


class Display:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stream = sys.stderr  # before a loop replaces it with one that also writes err.txt
        self._bar: tqdm | None = None
        self._loss = self._accuracy = ""

    def open(self, clock: Clock) -> None:
        self._clock, self._reported = clock, time.monotonic()
        if self._stream.isatty():
            tqdm.monitor_interval = 0  # no thread in a process that forks its loaders
            form = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(total=clock.steps, initial=clock.done, file=self._stream, bar_format=form, miniters=1)

    def step(self, done: int, logged: Row) -> None:
        self._clock.stepped(done)
        self._note_loss(logged)
        if self._bar is not None:
            self._bar.set_description_str(self._line(), refresh=False)
            self._bar.update(done - self._bar.n)
        if time.monotonic() - self._reported > REPORT_SECONDS:
            self.report()

    def record(self, record: Row, source_envs: list[int]) -> None:
        self._note_loss(record)
        self._accuracy = f"source accuracy {fmean(record.get(f'env{e}_out_acc', math.nan) for e in source_envs):.3f}"
        self.report()

    def report(self) -> None:
        self._reported = time.monotonic()
        self._folder.describe(progress=self._clock.progress())
        if self._bar is None:
            print(self._line(), file=self._stream, flush=True)
        else:
            self._bar.set_description_str(self._line())

    def make_room(self) -> None:
        """Clear the bar before something else is printed."""
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _note_loss(self, logged: Row) -> None:
        # DANN and others have no plain `loss`.
        name = "loss" if "loss" in logged else next((name for name in logged if "loss" in name), None)
        if name:
            self._loss = f"{name} {float(logged[name]):.4g}"

    def _line(self) -> str:
        clock = self._clock
        parts = [f"step {clock.done}/{clock.steps}", self._loss, self._accuracy, f"{clock.time_left()} left"]
        return ", ".join(filter(None, parts))
