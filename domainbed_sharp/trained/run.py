"""A finished run, opened again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from domainbed_sharp.data.fingerprints import class_names, data_change, data_fingerprint, environment_names
from domainbed_sharp.data.splits import EVAL_BATCH, STAND_INS, Split
from domainbed_sharp.errors import UserError, warn
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.prefix_cache import cache_prefix
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.host.protocols import domains_per_step
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures.head import logits_of
from domainbed_sharp.networks.arithmetic import Arithmetic
from domainbed_sharp.networks.plan import Plan
from domainbed_sharp.networks.python_modules import Trust
from domainbed_sharp.networks.sources import frozen_fingerprints
from domainbed_sharp.state.isolation import evaluating, forked_generators
from domainbed_sharp.state.weights import read_model_file
from domainbed_sharp.store.files import Row, read_rows
from domainbed_sharp.store.fingerprints import what_was_edited
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.trained.ensemble import Ensemble
from domainbed_sharp.trained.model import build_predictor, catalogue_of, saved_hparams
from domainbed_sharp.trained.preprocessing import Preprocessing, stand_in_dataset


def open_run(
    folder: str | Path,
    *,
    data_dir: str | Path | None = None,
    device: str = "cpu",
    augment: bool = True,
    trust_code: Trust = False,
) -> "TrainedRun":
    """The model, classes and splits of a finished run, ours or plain DomainBed's. See docs/reference/python.md."""
    return TrainedRun(RunFolder(folder), data_dir, device, augment, trusted=trust_code)


def open_step(folder: Path, step: str, data_dir: str | None, device: str, trusted: bool) -> "TrainedRun":
    """Open a run without augmentation, at the `last`, the `iid` or the `ood` step."""
    run = RunFolder(folder)
    description, file = run.read_description(), run.ood_model if step == "ood" else run.best_model
    if step == "last" or description.combined:
        return TrainedRun(run, data_dir, device, augment=False, trusted=trusted)
    if not (description.job and file.exists()):
        raise UserError(f"{folder} did not keep the weights of an `{step}` step. Use --step last.")
    return TrainedRun(run, data_dir, device, augment=False, weights=file, trusted=trusted)


class TrainedRun:
    """The data is read only once something needs it, so the model opens also where the data is gone."""

    def __init__(
        self,
        folder: RunFolder,
        data_dir: str | Path | None,
        device: str,
        augment: bool = True,
        weights: Path | None = None,
        trusted: Trust = False,
    ) -> None:
        if not folder.path.is_dir():
            raise UserError(f"{folder.path} is not a folder. Give the --output_dir of a run.")
        self.folder, self.description, self._device, self._augment = folder, folder.read_description(), device, augment
        if not folder.model.exists() and folder.state.exists():
            raise UserError(f"{folder.path} is not finished. Run its command again, and it resumes.")
        if not folder.model.exists() and any(folder.path.glob("*/model.pkl")):
            raise UserError(f"{folder.path} is a sweep. Give one of its run folders; `dbsharp hparams` names the best.")
        self.weights_file = weights or folder.model
        saved = read_model_file(self.weights_file)
        self.catalogue, self.hparams = catalogue_of(saved), saved_hparams(saved)
        self.execution = replace(self.description.execution, device=torch.device(device).type)
        config = replace(self.description.config(saved["args"]), execution=self.execution)
        self.config = config.with_(data_dir=str(data_dir)) if data_dir else config
        self.input_shape, self.n_classes = tuple(saved["model_input_shape"]), saved["model_num_classes"]
        self.combined, self._step = self.description.combined, saved.get("model_step") if weights else None
        with forked_generators():
            self.model = build_predictor(saved, folder.path, trusted).to(device)

    @cached_property
    def records(self) -> dict[int, Row]:
        rows = read_rows(self.folder.results, warn) if self.folder.results.exists() else []
        return {row["step"]: row for row in rows if isinstance(row.get("step"), int)}

    @property
    def step(self) -> int:
        return max(self.records, default=0) if self._step is None else self._step

    @property
    def name(self) -> str:
        """Its algorithm, as the tables spell it."""
        return self.config.algorithm + (f" [{self.combined.label}]" if self.combined else "")

    def _check_frozen_network(self) -> None:
        if change := what_was_edited(
            self.description.inputs, frozen_fingerprints(self.hparams, self.description.network)
        ):
            raise UserError(f"{self.folder.path} was trained on other features: {change} since. Put it back.")

    def dataset_dealt_by(self, seed: Any) -> Any:
        self._check_frozen_network()
        hparams = self.hparams | ({} if self._augment else {"data_augmentation": False})
        # The dataset comes straight after seeding: MNIST's environments are dealt by the global generator.
        with forked_generators(seed):
            self.catalogue.check_data(self.config.dataset, self.config.data_dir, None, self.execution.uncorrected)
            return self.catalogue.make_dataset(self.config, hparams, self.description.network)

    @cached_property
    def dataset(self) -> Any:
        dataset = self.dataset_dealt_by(self.config.seeds.data)
        if change := data_change(self.description, dataset):
            raise UserError(
                f"The data in {self.config.data_dir or self.config.dataset} has changed since this run was trained: "
                f"{change:.400}. Give the data that it was trained on as --data_dir."
            )
        return dataset

    @cached_property
    def missing_data(self) -> str | None:
        """Why the data cannot be had, if it cannot."""
        try:
            self.dataset  # noqa: B018
        except UserError as error:
            return str(error)
        return None

    def data_fields(self) -> Row:
        """What run.json says of the data."""
        return {
            "environments": environment_names(self.dataset),
            "classes": self.classes,
            "data": data_fingerprint(self.dataset),
        }

    @cached_property
    def classes(self) -> list[str]:
        """The name of each logit's class."""
        return list(self.description.classes) or class_names(self.dataset)

    @cached_property
    def batched_splits(self) -> dict[Key, Split]:
        return self.catalogue.splits(self.dataset, self.config, domains_per_step(self.hparams))

    @cached_property
    def splits(self) -> dict[Key, Any]:
        """A torch dataset of (x, y) for each (environment, "in", "out" or "uda")."""
        return {key: split.examples for key, split in self.batched_splits.items()}

    @property
    def chunk_size(self) -> int | None:
        return Ensemble.chunk_size(self.input_shape) if isinstance(self.model, Ensemble) else None

    @contextmanager
    def evaluating(self, settings: HookSettings, n_steps: int) -> Iterator[Run]:
        """The run as the hook takes it, within a block that computes as its own evaluations did."""
        # An ensemble has no weights of its own for the costly measures to move.
        settings = replace(settings, measures=()) if isinstance(self.model, Ensemble) else settings
        parts = self.catalogue.recipe(self.config.algorithm), self.model, self.dataset, self.batched_splits
        run = Run(
            replace(self.config, settings=settings), self.hparams, *parts, n_steps, self.combined, self.chunk_size
        )
        run.from_elsewhere = Plan.of(self.catalogue.our_hparams(self.hparams, self.config.algorithm)).is_from_elsewhere
        with forked_generators(self.config.seed), Arithmetic() as arithmetic, ExitStack() as stack:
            if self.description.network.cached or self.description.network.bypassed:
                for split in run.splits.values():  # the next model to see this data may be another
                    stack.callback(STAND_INS.pop, split.environment, None)
                with self.model.whole_first_member(run.device) if isinstance(self.model, Ensemble) else nullcontext():
                    cache_prefix(run)
            arithmetic.wrap(run.algorithm, partial(run.sources().first_inputs, 2), self.execution)
            yield run

    def pass_over(self, evaluation: Evaluation, run: Run, step: int, key: Key, n_earlier: int | None = None) -> float:
        """A split's accuracy, with the augmentation of that step's own evaluation where our loaders drew it."""
        n_earlier = sum(other < step for other in self.records) if n_earlier is None else n_earlier
        seed = self.catalogue.evaluation_seed(self.config.seed, n_earlier)
        return evaluation.pass_over(key, step, seed, partial(self.catalogue.accuracy, device=run.device))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        self._check_frozen_network()
        with forked_generators():
            dataset = stand_in_dataset(self) if self.missing_data else self.dataset
            target, kept = self.config.held_out[0], self.description.network
            return Preprocessing(dataset, target, self.input_shape, self.hparams, self._device, kept)

    @torch.no_grad()
    def predict(self, images: Tensor | Sequence[Any]) -> Tensor:
        """Logits on the CPU. A tensor is taken as the model's input; paths and PIL images are prepared for it."""
        if not len(images) or isinstance(images, (str, Path)):
            raise UserError("`images` must be a tensor of inputs, or a list of paths or PIL images, and not empty.")
        size = self.chunk_size or EVAL_BATCH
        batches = (self._inputs(images[start : start + size]) for start in range(0, len(images), size))
        with evaluating(self.model):
            return torch.cat([logits_of(self.model.predict(x.to(self._device))).cpu() for x in batches])

    def _inputs(self, images: Any) -> Tensor:
        if all(isinstance(image, (str, Path, Image.Image)) for image in images):
            return self.preprocessing.batch(list(map(self.preprocessing.picture, images)))
        x = images if isinstance(images, Tensor) else torch.stack([torch.as_tensor(image) for image in images])
        if tuple(x.shape[1:]) != self.input_shape:
            raise UserError(f"The model takes a batch of inputs of shape {self.input_shape}, not {tuple(x.shape)}.")
        return x
