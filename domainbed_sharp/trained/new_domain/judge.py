"""A judge: a second model, whose disagreement with the first estimates that one's error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from domainbed_sharp.bounds.bound import Bound
from domainbed_sharp.data.fingerprints import data_fingerprint, file_samples
from domainbed_sharp.data.reader import read_picture
from domainbed_sharp.data.splits import EVAL_BATCH
from domainbed_sharp.errors import UserError, refuse
from domainbed_sharp.host.catalogue import default_device
from domainbed_sharp.networks.factory import Networks
from domainbed_sharp.networks.plan import Plan
from domainbed_sharp.networks.sources import network_problems
from domainbed_sharp.progress import progress
from domainbed_sharp.store.warnings import listed
from domainbed_sharp.trained.run import TrainedRun, open_step

SOURCE_EXAMPLES = 1000  # of the source out-splits together
ESTIMATE = Bound("estimate", "target_inputs")


@dataclass(frozen=True)
class Judge:
    name: str
    logits: Callable[[Sequence[Any]], Tensor]  # of paths, for the classes in the model's order
    run: TrainedRun | None = None

    def classify(self, pictures: Sequence[Any]) -> NDArray:
        size = (self.run and self.run.chunk_size) or EVAL_BATCH
        starts = progress(range(0, len(pictures), size), desc="the judge", unit="batch")
        logits = torch.cat([self.logits(pictures[start : start + size]) for start in starts])
        if not logits.isfinite().all():
            raise UserError(f"The judge {self.name} has diverged: its logits are not finite. Use another.")
        return logits.argmax(1).numpy()


def open_judge(spec: str, classes: list[str], trusted: bool) -> Judge:
    if spec.startswith("clip:"):
        return Judge(f"zero-shot {spec}", _zero_shot(spec, classes))
    if not Path(spec).is_dir():
        raise UserError(f'--judge is a run folder or a name such as "clip:ViT-B-32", and {spec} is neither.')
    run = open_step(Path(spec), "last", None, default_device(), trusted)
    if sorted(run.classes) != sorted(classes):
        odd = listed(sorted({*run.classes} ^ {*classes}))
        raise UserError(f"The judge {spec} has other classes than the model: only one of them has {odd}. Use another.")
    order = [run.classes.index(name) for name in classes]
    return Judge(spec, lambda pictures: run.predict(pictures)[:, order], run)


def _zero_shot(spec: str, classes: list[str]) -> Callable[[Sequence[Any]], Tensor]:
    hparams = {"backbone": spec, "head": "fixed_text"}
    refuse(network_problems(hparams), "Cannot use this judge")
    networks, device = Networks(hparams), default_device()
    networks.classes = classes
    inputs = networks.source and networks.source.inputs()
    assert inputs and inputs.side and inputs.transform
    featurizer: Any = networks.featurizer((3, inputs.side, inputs.side), hparams)
    head = networks.classifier(featurizer.n_outputs, len(classes), torch.nn.Identity)
    model, transform = torch.nn.Sequential(featurizer, head).to(device).eval(), inputs.transform(inputs.side)

    @torch.no_grad()
    def logits(paths: Sequence[Any]) -> Tensor:
        return model(torch.stack([transform(read_picture(path)) for path in paths]).to(device)).cpu()

    return logits


@dataclass(frozen=True)
class OnSources:
    """How the model and the judge did on examples of the model's source out-splits."""

    model_wrong: NDArray
    judge_wrong: NDArray
    disagree: NDArray


@dataclass(frozen=True)
class Verdict:
    name: str
    classes: NDArray  # the judge's, for each picture of the folder
    disagree: NDArray
    sources: OnSources | None
    doubt: str | None

    @property
    def bound(self) -> Bound:
        terms: dict[str, Any] = {"judge": self.name, "n_target": len(self.disagree)}
        if self.sources:
            terms |= {
                "source_loss": self.sources.model_wrong.mean(),
                "judge_source_loss": self.sources.judge_wrong.mean(),
            }
            terms |= {"n_source": len(self.sources.disagree)}
        return ESTIMATE.of(self.disagree.mean(), terms).flagged(self.doubt or "")

    @property
    def rates(self) -> tuple[float, float] | None:
        """The model's rates of error where the judge agrees and where it does not, as the sources suggest them."""
        if self.sources is None or self.doubt:
            return None
        parts = (self.sources.model_wrong[self.sources.disagree == kind] for kind in (False, True))
        agreeing, disagreeing = ((wrong.sum() + 0.5) / (len(wrong) + 1) for wrong in parts)
        return agreeing, disagreeing

    def sentences(self) -> list[str]:
        found = [
            f"The judge, {self.name}, disagrees on {self.disagree.mean():.1%} of the pictures. That estimates the "
            "error, and is no bound: it is off by up to the judge's own error here."
        ]
        if self.sources:
            found.append(
                f"On {len(self.sources.disagree):,} held-out source examples the model's error is "
                f"{self.sources.model_wrong.mean():.1%}, and the judge's {self.sources.judge_wrong.mean():.1%}."
            )
        return found + ([f"The estimate is in doubt. {self.doubt}"] if self.doubt else [])


def verdict_of(judge: Judge, trained: TrainedRun, paths: list[Path], answers: list[int]) -> Verdict:
    classes, sources = judge.classify(paths), _on_sources(judge, trained)
    doubt = None
    if sources is None:
        doubt = "The judge could not be tried on the source pictures, so it may be the weaker model."
    elif judge.run and _may_have_seen(judge.run, trained):
        doubt = "The judge may have been trained on those source examples, so its error there says nothing."
    elif sources.judge_wrong.sum() >= sources.model_wrong.sum():
        doubt = "The judge is no better than the model on the sources, so the disagreements may be its own mistakes."
    return Verdict(judge.name, classes, classes != np.array(answers), sources, doubt)


def _on_sources(judge: Judge, trained: TrainedRun) -> OnSources | None:
    if trained.missing_data:
        return None
    dataset, examples = getattr(trained.dataset, "original", trained.dataset), []
    held_out = {
        env: split
        for (env, name), split in trained.batched_splits.items()
        if name == "out" and env not in trained.config.held_out
    }
    for env, split in held_out.items():
        samples = file_samples(dataset[env])
        if samples is None and not (judge.run and judge.run.input_shape == trained.input_shape == dataset.input_shape):
            return None
        examples += [(samples or dataset[env])[row] for row in split.rows[: max(1, SOURCE_EXAMPLES // len(held_out))]]
    pictures, labels = [each[0] for each in examples], np.array([int(each[1]) for each in examples])
    ours, theirs = trained.predict(pictures).argmax(1).numpy(), judge.classify(pictures)
    return OnSources(ours != labels, theirs != labels, ours != theirs)


def _may_have_seen(judge: TrainedRun, model: TrainedRun) -> bool:
    """Runs of one trial on the same data hold out the same examples, whatever their targets."""
    if Plan.of(judge.catalogue.our_hparams(judge.hparams, judge.config.algorithm)).is_from_elsewhere:
        return True
    if judge.description.untrained:
        return False
    data = [
        run.description.data or (None if run.missing_data else data_fingerprint(run.dataset)) for run in (judge, model)
    ]
    return data[0] != data[1] or any(
        getattr(judge.config, name) != getattr(model.config, name) for name in ("trial_seed", "holdout_fraction")
    )
