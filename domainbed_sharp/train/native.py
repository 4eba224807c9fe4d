"""Our own train loop, for any catalogue. It writes DomainBed's records, and it can resume."""

import inspect
import io
import json
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
import torch

from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.data.splits import Batch
from domainbed_sharp.errors import Stopped
from domainbed_sharp.host.protocols import domains_per_step
from domainbed_sharp.measures.readout import DIVERGED
from domainbed_sharp.state.isolation import Generators, seed_everything
from domainbed_sharp.state.weights import write_model_file
from domainbed_sharp.store.job import SAVE_MINUTES, is_past
from domainbed_sharp.train.attempt import Attempt
from domainbed_sharp.train.saved_state import SavedState
from domainbed_sharp.train.signals import StopRequest, deferred_stop


@dataclass
class _Position:
    done: int = 0  # steps
    evaluating: bool = False  # whether the last of them still lacks its record
    diverged: bool = False  # for good, so that further steps would change nothing
    logged: dict[str, list] = field(default_factory=dict)  # since the last record


class _BrokenOff(BaseException):
    pass


class NativeLoop:
    """Everything that draws on the global generators comes in the order of DomainBed's train.py."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._folder = attempt, attempt.folder

    def run(self) -> None:
        attempt = self._attempt
        with _logging_to(self._folder.path):
            self._prepare()
            self._state, self._position = SavedState(attempt), _Position()
            if self._folder.state.exists():
                self._position = self._state.load()
                print(f"Resuming after {self._position.done} of {self._run.n_steps} steps.", file=sys.stderr)
            self._state.check()
            attempt.begin(self._position.done - self._position.evaluating)
            if not self._train():
                return
            self._write_model(self._folder.model.name)
            attempt.finish()
        self._folder.mark_done()

    def _prepare(self) -> None:
        attempt, catalogue, job = self._attempt, self._attempt.catalogue, self._attempt.job
        hparams = catalogue.hparams(job)
        seed_everything(job.seed)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        dataset = attempt.dataset(job, hparams)
        splits = catalogue.splits(dataset, job, domains_per_step(hparams))
        self._streams = catalogue.streams(splits, job, hparams)
        self._batch_size = hparams["batch_size"]
        n_domains = sum(splits[env, "in"].n_domains for env in range(len(dataset)) if env not in job.held_out)
        algorithm = attempt.algorithm(job.algorithm, dataset.input_shape, dataset.num_classes, n_domains, hparams)
        base = algorithm.base if isinstance(algorithm, Composite) else algorithm
        self._takes_unlabelled = len(inspect.signature(base.update).parameters) > 1  # the oldest forks' do not
        self._run = attempt.prepare(job, hparams, algorithm, dataset, splits)

    def _batches(self, name: str) -> Iterator[list[Batch]]:
        splits = {self._run.splits[key]: stream for key, stream in self._streams.items() if key[1] == name}
        streams = [
            map(split.by_domain, split.endless(self._batch_size, seed, weights, self._position.done))
            for split, (seed, weights) in splits.items()
        ]
        return (list(chain(*batches)) for batches in zip(*streams, strict=True))

    def _train(self) -> bool:
        """One small piece of work at a time, with a chance to stop after each. Returns False where it pauses."""
        position, n_steps, job = self._position, self._run.n_steps, self._attempt.job
        interval = 60 * (SAVE_MINUTES if job.save_minutes is None else job.save_minutes)
        labelled, unlabelled = self._batches("in"), self._batches("uda")
        last_save = time.monotonic()
        with deferred_stop() as stop:
            while (position.done < n_steps and not position.diverged) or position.evaluating:
                if not position.evaluating:
                    self._step(labelled, unlabelled)
                elif not self._evaluate_a_split(stop):
                    self._record()
                    over = position.done == n_steps or position.diverged
                    pausing = (
                        not over and job.pause_at is not None and is_past(position.done - 1, job.pause_at, n_steps)
                    )
                    # Also at the end, so that a kill while measuring costs no training.
                    if time.monotonic() - last_save >= interval or over or pausing:
                        if self._state.save(position) and pausing:
                            self._folder.describe(paused_at=job.pause_at)
                            return False
                        last_save = time.monotonic()
                    elif position.done == 1:
                        self._state.check()
                if stop.number:
                    saved = self._state.save(position)
                    outcome = f"{position.done} of {n_steps} steps are saved" if saved else "It could not be saved"
                    raise Stopped(stop.number, outcome)
        return True

    def _step(self, labelled: Iterator[list[Batch]], unlabelled: Iterator[list[Batch]]) -> None:
        run, position, started = self._run, self._position, time.perf_counter()
        minibatches = [(x.to(run.device), y.to(run.device)) for x, y in next(labelled)]
        adapting = run.config.task == "domain_adaptation"
        inputs = [x.to(run.device) for x, _ in next(unlabelled)] if adapting else None
        values = run.algorithm.update(minibatches, *[inputs] * (adapting or self._takes_unlabelled))
        for name, value in [("step_time", time.perf_counter() - started), *values.items()]:
            position.logged.setdefault(name, []).append(value)
        step, position.done = position.done, position.done + 1
        position.evaluating = step % self._attempt.clock.checkpoint_freq == 0 or position.done == run.n_steps
        self._attempt.display.step(position.done, values)

    def _evaluate_a_split(self, stop: StopRequest) -> bool:
        """Whether there was one left. A stop breaks it off between two batches, and it leaves no trace."""
        run, catalogue, state = self._run, self._attempt.catalogue, self._attempt.hook.state
        if not (key := next((key for key in run.splits if key not in state.evaluation.accuracies), None)):
            return False

        def until_a_stop(batches: Iterable[Batch]) -> Iterator[Batch]:
            for batch in batches:
                yield batch
                if stop.number:
                    raise _BrokenOff

        seed, generators = catalogue.evaluation_seed(torch.initial_seed(), state.n_checkpoints), Generators()
        try:
            state.evaluation.pass_over(
                key,
                self._position.done - 1,
                seed,
                lambda model, each: catalogue.accuracy(model, until_a_stop(each), run.device),
            )
        except _BrokenOff:
            del state.evaluation.readouts[key]
            generators.restore()
        return True

    def _has_diverged(self) -> bool:
        """The weights count as well as the outputs, since an average may outlast its base and an overflow may pass."""
        algorithm, readouts = self._run.algorithm, self._attempt.hook.state.evaluation.readouts.values()
        if not all(readout.reason == DIVERGED for readout in readouts):
            return False
        base = algorithm.base if isinstance(algorithm, Composite) else algorithm
        return any(weight.isnan().any() for weight in base.parameters())

    def _record(self) -> None:
        attempt, run, position, step = self._attempt, self._run, self._position, self._position.done - 1
        smallest = min(len(split) for (_, name), split in run.splits.items() if name == "in")
        record = {"step": step, "epoch": step / (smallest / self._batch_size)}
        record |= {name: float(np.mean(values)) for name, values in position.logged.items()}
        record |= attempt.hook.state.evaluation.record()
        record["mem_gb"] = torch.cuda.max_memory_allocated() / 2**30
        position.diverged = self._has_diverged()
        sharpness = attempt.hook.checkpoint(step, is_last=position.diverged)
        with self._folder.results.open("a") as file:
            file.write(
                json.dumps({**record, "args": run.config.record_args, "hparams": run.hparams}, sort_keys=True) + "\n"
            )
        position.evaluating, position.logged = False, {}
        attempt.display.make_room()
        print("  ".join(f"{name} {value:.6g}" for name, value in record.items()), flush=True)
        attempt.recorded(record, sharpness)
        if run.config.save_model_every_checkpoint:
            self._write_model(f"model_step{step}.pkl")

    def _write_model(self, name: str) -> None:
        if not self._run.config.skip_model_save:
            write_model_file(self._folder.path / name, self._run.model_file(self._run.algorithm.state_dict()))


class _Tee(io.TextIOBase):
    def __init__(self, stream: TextIO, log: Path) -> None:
        self._stream, self._log = stream, log
        log.touch()

    def write(self, text: str) -> int:
        with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        self._stream.write(text)
        self._stream.flush()
        return len(text)


@contextmanager
def _logging_to(folder: Path) -> Iterator[None]:
    with redirect_stdout(_Tee(sys.stdout, folder / "out.txt")), redirect_stderr(_Tee(sys.stderr, folder / "err.txt")):
        try:
            yield
        except Exception:
            with suppress(OSError), (folder / "err.txt").open("a", encoding="utf-8") as file:
                traceback.print_exc(file=file)
            raise
