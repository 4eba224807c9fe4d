"""A train loop that writes DomainBed's records."""

import io
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

import torch

from domainbed_sharp.algorithms.hparams import draw
from domainbed_sharp.algorithms.interface import Minibatches
from domainbed_sharp.data import DATASETS
from domainbed_sharp.data.environments import split_environments
from domainbed_sharp.data.loaders import Source
from domainbed_sharp.engines.engine import Engine, check_split_sizes, default_device
from domainbed_sharp.engines.standalone import erm
from domainbed_sharp.hook.hook import Hook
from domainbed_sharp.hook.run import Run
from domainbed_sharp.hook.weights import save_checkpoint
from domainbed_sharp.measures.isolation import seed_everything
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import Job, seed_hash

EXTRAS = {"engine": "standalone"}  # in a checkpoint, tells the loader which ERM to build


class _Tee(io.TextIOBase):
    def __init__(self, stream: TextIO, log: Path) -> None:
        self._stream, self._log = stream, log
        log.touch()

    def write(self, text: str) -> int:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(text)
        return self._stream.write(text)


class Standalone(Engine):
    name = "standalone"

    def __init__(self) -> None:
        self.bases = {"ERM": erm.ERM}
        self.datasets = DATASETS

    def base_hparams(self, base: str, dataset: str, seed: int | None) -> dict[str, Any]:
        return draw((*erm.SEARCH_SPACES[dataset], *erm.EVERY_DATASET), dataset, seed)

    @contextmanager
    def building(self, hparams: Mapping[str, Any], pretrained: bool = True) -> Iterator[None]:
        token = erm.PRETRAINED.set(pretrained)
        try:
            yield
        finally:
            erm.PRETRAINED.reset(token)

    def train(self, job: Job) -> None:
        out, err = _Tee(sys.stdout, job.folder.path / "out.txt"), _Tee(sys.stderr, job.folder.path / "err.txt")
        with redirect_stdout(out), redirect_stderr(err):
            self._loop(job)

    def _loop(self, job: Job) -> None:
        run, folder = self._prepare(job), job.folder
        hook = Hook(run, folder, EXTRAS)
        every = run.args["checkpoint_freq"] or run.dataset.CHECKPOINT_FREQ
        logged: dict[str, list[float]] = defaultdict(list)
        for step, minibatches in zip(range(run.n_steps), _minibatches(run), strict=False):
            started = time.perf_counter()
            values = run.algorithm.update(minibatches, None)
            for name, value in {**values, "step_time": time.perf_counter() - started}.items():
                logged[name].append(value)
            if step % every == 0 or step == run.n_steps - 1:
                _record(hook, folder, step, {name: fmean(values) for name, values in logged.items()})
                logged.clear()
                if run.args["save_model_every_checkpoint"]:
                    _save(run, folder, f"model_step{step}.pkl")
        _save(run, folder, folder.model.name)
        hook.finish()
        folder.mark_done()

    def _prepare(self, job: Job) -> Run:
        args, hparams, device = job.args, self.hparams(job.args), default_device()
        seed_everything(args["seed"])
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        dataset = self.make_dataset(args, hparams, job.fast)
        splits = {key: Source(s, dataset.N_WORKERS) for key, s in split_environments(dataset, args).items()}
        check_split_sizes({key: len(split) for key, split in splits.items()})
        n_domains = len(dataset) - len(args["test_envs"])
        algorithm = self.make_algorithm(args["algorithm"], dataset.input_shape, dataset.num_classes, n_domains, hparams)
        recipe, n_steps = self.recipe(args["algorithm"]), args["steps"] or dataset.N_STEPS
        return Run(args, hparams, job.settings, recipe, algorithm.to(device), dataset, splits, n_steps, device)


def _minibatches(run: Run) -> Iterator[Minibatches]:
    streams = []
    for env in run.source_envs:
        source = run.splits[env, "in"]
        weights = source.balancing_weights() if run.hparams["class_balanced"] else None
        streams.append(source.endless(run.hparams["batch_size"], seed_hash(run.args["seed"], env), weights))
    for batches in zip(*streams, strict=True):
        yield [(x.to(run.device), y.to(run.device)) for x, y in batches]


def _record(hook: Hook, folder: RunFolder, step: int, logged: dict[str, float]) -> None:
    run = hook.run
    run.algorithm.eval()
    accuracies = {run.record_key(key): hook.evaluation.pass_over(key) for key in run.splits}
    run.algorithm.train()
    hook.checkpoint(step)
    smallest = min(len(split) for (_, name), split in run.splits.items() if name == "in")
    progress = {"step": step, "epoch": step * run.hparams["batch_size"] / smallest, **logged, **accuracies}
    with folder.results.open("a") as file:
        file.write(json.dumps({**progress, "args": run.args, "hparams": run.hparams}, sort_keys=True) + "\n")
    print("  ".join(f"{name} {value:.6g}" for name, value in progress.items()))


def _save(run: Run, folder: RunFolder, name: str) -> None:
    if not run.args["skip_model_save"]:
        save_checkpoint(folder.path / name, run.checkpoint(run.algorithm.state_dict()) | EXTRAS)
