"""A finished run, opened again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from domainbed_sharp.data.fingerprints import class_names, data_change, data_print, environment_names
from domainbed_sharp.data.reader import as_shown, read_picture
from domainbed_sharp.data.splits import EVAL_BATCH, Split
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.run import Key
from domainbed_sharp.measures.head import logits_of
from domainbed_sharp.records import revisions
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import TRAIN_DEFAULTS, seeds_of
from domainbed_sharp.state.isolation import evaluating, forked_generators
from domainbed_sharp.state.weights import read_model_file
from domainbed_sharp.trained.model import build_predictor, catalogue_of, saved_hparams


def open_run(
    folder: str | Path, *, data_dir: str | Path | None = None, device: str = "cpu", augment: bool = True
) -> "TrainedRun":
    """The model, classes and splits of a finished run, ours or plain DomainBed's. See docs/python.md."""
    if not Path(folder).is_dir():
        raise UserError(f"{folder} is not a folder. Give the --output_dir of a run.")
    return TrainedRun(RunFolder(folder), data_dir, device, augment)


class TrainedRun:
    """The data is read only once something needs it, so the model opens also where the data is gone."""

    def __init__(self, folder: RunFolder, data_dir: str | Path | None, device: str, augment: bool) -> None:
        self._description, self._device, self._augment = folder.read_description(), device, augment
        if not folder.model.exists() and folder.state.exists():
            raise UserError(f"{folder.path} is not finished. Run its command again, and it resumes.")
        saved = read_model_file(folder.model)
        self.catalogue, self.hparams = catalogue_of(saved), saved_hparams(saved)
        self.args = TRAIN_DEFAULTS | saved["args"] | ({"data_dir": str(data_dir)} if data_dir else {})
        self.execution = replace(self._description.executed, device=torch.device(device).type)
        self._input_shape = tuple(saved["model_input_shape"])
        with forked_generators():
            self.model = build_predictor(saved).to(device)

    @cached_property
    def dataset(self) -> Any:
        hparams = self.hparams | ({} if self._augment else {"data_augmentation": False})
        # The dataset comes straight after seeding: MNIST's environments are dealt by the global generator.
        with forked_generators(seeds_of(self.args, self.execution).data), revisions.under(self.execution.revision):
            self.catalogue.check_data(self.args["dataset"], self.args["data_dir"])
            dataset = self.catalogue.make_dataset(self.args, hparams, self.execution)
        now = data_print(dataset), class_names(dataset), environment_names(dataset)
        if change := data_change(self._description, *now):
            raise UserError(
                f"The data in {self.args['data_dir'] or self.args['dataset']} has changed since this run was trained: "
                f"{change:.400}. Give the data that it was trained on as --data_dir."
            )
        return dataset

    @cached_property
    def classes(self) -> list[str]:
        """The name of each logit's class."""
        return list(self._description.classes) or class_names(self.dataset)

    @cached_property
    def batched_splits(self) -> dict[Key, Split]:
        return self.catalogue.splits(self.dataset, self.args, self.execution)

    @cached_property
    def splits(self) -> dict[Key, Any]:
        """By (environment, "in", "out" or "uda"), a torch dataset of (x, y)."""
        return {key: split.examples for key, split in self.batched_splits.items()}

    @torch.no_grad()
    def predict(self, images: Tensor | Sequence[Any]) -> Tensor:
        """Logits on the CPU. A tensor is taken as the model's input; paths and PIL images are prepared for it."""
        if not len(images) or isinstance(images, (str, Path)):
            raise UserError("`images` must be a tensor of inputs, or a list of paths or PIL images, and not empty.")
        batches = (self._inputs(images[start : start + EVAL_BATCH]) for start in range(0, len(images), EVAL_BATCH))
        with evaluating(self.model):
            return torch.cat([logits_of(self.model.predict(x.to(self._device))).cpu() for x in batches])

    def _inputs(self, images: Any) -> Tensor:
        if not all(isinstance(image, (str, Path, Image.Image)) for image in images):
            x = images if isinstance(images, Tensor) else torch.stack([torch.as_tensor(image) for image in images])
            if tuple(x.shape[1:]) != self._input_shape:
                raise UserError(
                    f"The model takes a batch of inputs of shape {self._input_shape}, not {tuple(x.shape)}."
                )
            return x
        # A target is never augmented, so its transform is the one that evaluation uses.
        target = self.dataset[self.args["test_envs"][0]]
        transform, read = getattr(target, "transform", None), getattr(target, "loader", read_picture)
        if transform is None:
            raise UserError(
                f"This run's inputs are not picture files. Give a tensor of shape (n, *{self._input_shape})."
            )
        shown = as_shown if read is read_picture else lambda image: image.convert("RGB")
        return torch.stack([transform(shown(each) if isinstance(each, Image.Image) else read(each)) for each in images])
