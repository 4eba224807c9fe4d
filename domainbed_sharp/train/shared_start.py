"""--shared_start: the fingerprint of a run's first weights, and the head that a group of runs probes once."""

import math
import sys
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_sharp.algorithms.batch_norm import unfrozen_names
from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.run import Run
from domainbed_sharp.measures.head import HeadPass, HeadTap, NoHead
from domainbed_sharp.state.isolation import evaluating, forked_generators, preserved_buffers, preserved_modes
from domainbed_sharp.state.weights import predicting_tensors
from domainbed_sharp.store import files, locks
from domainbed_sharp.store.description import DataFingerprint
from domainbed_sharp.store.fingerprints import digest

PROBE_EXAMPLES = 50_000  # at most, over all sources
PROBE_ITERATIONS = 200
ROUNDING = 0.01  # by which two devices may differ in the features, as a share of their norm
PROBE_DECAY = 1e-3  # on features whose mean variance is 1


def share_start(run: Run, data: DataFingerprint, sweep: Path) -> str:
    """Give the run its group's probed head if it asks for one. Returns a fingerprint of the weights that predict."""
    model = predictor_of(run.algorithm)
    x = run.sources().first_inputs(2)

    def fingerprint() -> str:
        frozen = [each.frozen.fingerprint for each in run.featurizers[:1] if each.frozen.tensors]
        return digest(
            chain(frozen, (t.detach().float().cpu().numpy().tobytes() for t in predicting_tensors(model, x).values()))
        )

    live = unfrozen_names(model)
    with forked_generators(0), evaluating(model), preserved_buffers(model), torch.no_grad():
        if run.execution.shared_start == "probe":
            split = [run.config.trial_seed, run.config.holdout_fraction]
            key = digest(
                [fingerprint(), data, tuple(run.dataset.input_shape), sorted(run.config.held_out), split, live]
            )
            _take_probed_head(run, _trained_head(model, x), live, sweep / ".dbsharp" / "probes" / key)
        return fingerprint()


def _trained_head(model: Any, x: Tensor) -> HeadPass:
    _, found = HeadTap(model)(partial(model.predict, x))
    optimizers = [value for value in vars(model).values() if isinstance(value, torch.optim.Optimizer)]
    trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    if isinstance(found, NoHead) or (trained and id(found.head.weight) not in trained):
        raise UserError(
            f"--shared_start probe trains the linear head, and {type(model).__name__} does not predict through one "
            "that it trains. Use --shared_start random."
        )
    return found


def _take_probed_head(run: Run, found: HeadPass, live: list[str], stem: Path) -> None:
    """The first run to come trains it. The others wait, so that all have the same bits on any machine.

    Equal weights may give other features, after an edit or on another frozen network. So a few are kept with each head.
    """
    model = predictor_of(run.algorithm)
    x = next(run.unaugmented((run.source_envs[0], "in")).in_order(4, seed=0, limit=4))[0].to(run.device)
    features = _trained_head(model, x).features.float().cpu()
    with locks.holding(stem.with_suffix(".lock"), patience=math.inf):
        for path in chain([stem.with_suffix(".pt")], (stem.with_suffix(f".{n}.pt") for n in count(1))):
            if not path.exists():
                print("Probing the head, once for this dataset, target and trial.", file=sys.stderr)
                head = fitted_head(*_source_features(run, live), len(found.weight), found.bias is not None)
                with files.replacing(path) as aside:
                    torch.save([part.cpu() for part in (*head, features)], aside)
            weight, bias, *kept = torch.load(path, weights_only=True)  # release 0.2.0 kept no features
            if not any(
                each.shape != features.shape or (each - features).norm() > ROUNDING * each.norm() for each in kept
            ):
                break
    found.head.weight.copy_(weight.view_as(found.head.weight) / found.scale)
    if found.head.bias is not None:
        found.head.bias.copy_(bias / found.scale)


def _source_features(run: Run, live: list[str]) -> tuple[Tensor, Tensor]:
    """The features of the source in-splits alone, so that the probe chooses nothing on the validation examples.

    The `live` BatchNorm layers normalise mixed batches, as they will in training. Their stored statistics may be
    those of another dataset, under which the head would be fitted to features that training never sees.
    """
    model, batches = predictor_of(run.algorithm), []
    tap, limit = HeadTap(model), PROBE_EXAMPLES // len(run.source_envs)
    passes = [
        run.unaugmented((env, "in")).in_order(run.eval_batch_size, seed=0, limit=limit) for env in run.source_envs
    ]
    with preserved_modes(model), preserved_buffers(model):
        for name in live:
            model.get_submodule(name).train()
        for parts in zip(*passes, strict=False) if live else zip(chain(*passes)):
            x, y = (torch.cat([part[column] for part in parts]).to(run.device) for column in range(2))
            if len(y) > 1 or not live:
                found: Any = tap(partial(model.predict, x))[1]
                batches.append((found.features.float().clone(), y))
    return torch.cat([features for features, _ in batches]), torch.cat([y for _, y in batches])


@torch.enable_grad()
def fitted_head(features: Tensor, labels: Tensor, n_classes: int, with_bias: bool = True) -> tuple[Tensor, Tensor]:
    """The weight and bias of a ridge logistic regression. The features' scale and offset do not change its logits."""
    centre = features.mean(0) * with_bias
    scale = (features - centre).square().mean().sqrt().clamp_min(1e-12)
    x = (features - centre) / scale
    weight, bias = x.new_zeros(n_classes, x.shape[1], requires_grad=True), x.new_zeros(n_classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=PROBE_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(x @ weight.T + bias * with_bias, labels) + PROBE_DECAY / 2 * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    rows = weight.detach() / scale
    return rows, bias.detach() - rows @ centre
