"""What one evaluation pass over a split leaves behind: exact sums, a few numbers for each example, and a sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.errors import RunFailed, UserError, describe
from domainbed_sharp.measures import last_layer
from domainbed_sharp.measures.counts import Counts
from domainbed_sharp.measures.head import HeadPass, NoHead, as_logits, logits_of

CONFIDENCE_BINS = 15
DIVERGED = "The model diverged: its features or logits are not finite."
CHUNK_ROWS = 2048  # small batches are gathered up to this, to spread the cost of each call


@dataclass(frozen=True)
class Sample:
    """Examples of a split, in the split's own order whatever the order of evaluation."""

    features: NDArray  # without a linear head it has no columns
    logits: NDArray
    labels: NDArray
    projected: NDArray  # the inputs along three fixed random directions

    @classmethod
    def join(cls, samples: list["Sample"]) -> "Sample":
        return cls(*(np.concatenate([getattr(s, f.name) for s in samples]) for f in fields(cls)))


@dataclass
class Outputs:
    """What a model gave for some examples, on the CPU, with a row for each. The logits are in float64."""

    logits: Tensor
    labels: Tensor
    features: Tensor  # the head's input; without a linear head it has no columns
    weight: Tensor  # the head's, C × m
    binary: bool  # whether the model gave one logit z, which stands here for the two logits (0, z)

    @cached_property
    def log_p(self) -> Tensor:
        return self.logits.T.log_softmax(0).T  # classes lie along the first axis in memory, which is faster

    @cached_property
    def p(self) -> Tensor:
        return self.log_p.exp()

    @cached_property
    def losses(self) -> Tensor:
        return -self.log_p.T.gather(0, self.labels[None])[0]

    @cached_property
    def curvature(self) -> Tensor:
        return last_layer.curvature_sum(self.features, self.logits)


def complements(p: NDArray) -> NDArray:
    """1 − p, for rows of probabilities, without the cancellation where p is nearly 1.

    >>> complements(np.array([[1.0, 1e-30]])).tolist()
    [[1e-30, 1.0]]
    """
    small = p <= 0.5
    return np.where(small, 1 - p, (p * small).sum(1, keepdims=True))


@lru_cache(maxsize=4)
def projection_matrix(dim: int) -> NDArray:
    """dim × 3, entries from U(0, 1), each direction summing to 1 (Zou et al., G.3.1)."""
    matrix = np.random.default_rng(0).random((3, dim))
    return (matrix / matrix.sum(1, keepdims=True)).T.astype(np.float32)


@lru_cache(maxsize=4)
def _directions(dim: int, device: torch.device) -> Tensor:
    return torch.from_numpy(projection_matrix(dim)).to(device)


class Readout:
    """Accumulates the batches of one split. `keep_bytes` per example of the split are spent on the sample.

    The sample is the split's first examples, which is a random one because splits are shuffled.
    """

    def __init__(
        self,
        size: int,
        keep_bytes: float = 0,
        projected: NDArray | None = None,
        groups: NDArray | None = None,
        with_pairs: bool = False,
        totals: Mapping[str, Callable[[Outputs], Tensor]] | None = None,
    ) -> None:
        """`projected` is that of the split's first examples, if it is known already. The next two are for `Counts`."""
        self._counted = groups, with_pairs
        self.counts: Counts | None = None
        self._projected = projected
        self.size = size
        self.n = 0
        self.reason: str | None = None  # why there is nothing to measure
        self.headless: str | None = None  # why there are logits but no features
        self.n_classes = 0
        self.weight, self.bias, self.fixed_head = torch.zeros(0, 0), np.zeros(0), False
        self.bins = np.zeros((3, CONFIDENCE_BINS))  # by confidence: the examples, the right ones, and its sum
        # For each example, once it is closed: its cross-entropy, its error, the lead of its top logit, and 1 − ‖p‖².
        self.losses, self.errors, self.leads, self.doubts = np.zeros((4, 0))
        self._each: list[NDArray] = []
        self.sample: Sample | None = None
        self.spare: NDArray | None = None  # an earlier sample's features, to write over: fresh memory is much slower
        self._keep_bytes = keep_bytes
        self._pending: list[tuple[list[Tensor], NDArray]] = []
        self._pending_rows = 0
        self._totals, self._sums = dict(totals or {}), dict.fromkeys(totals or (), 0.0)
        self._failures: dict[str, str] = {}

    def add(self, prediction: Any, found: HeadPass | NoHead, x: Tensor, labels: Tensor, positions: NDArray) -> None:
        """The first two are what a `HeadTap` gives. `positions` are the examples' indices in the split."""
        is_first = not self.n and not self._pending
        if isinstance(found, NoHead) and not self.headless and not is_first:
            return self.give_up("The model predicts through a linear head on some batches only.")
        if isinstance(found, NoHead) or self.headless:
            self.headless = self.headless or str(found)
            logits = as_logits(logits_of(prediction).unsqueeze(-1))
            return self._add([logits[:, :0], logits, labels], x, positions)
        if is_first:
            rows = (int(len(found.weight) == 1), 0)
            self.weight = F.pad(found.weight.detach().cpu(), (0, 0, *rows)).clone()
            bias = found.weight.new_zeros(len(found.weight)) if found.bias is None else found.bias
            self.bias = np.pad(bias.detach().cpu().double().numpy(), rows)
            own = found.head.parameters() if isinstance(found.head, nn.Module) else None
            self.fixed_head = own is not None and not any(p.requires_grad and p.numel() for p in own)
        # Contiguous, so that a transformer's class token does not keep all the other tokens alive.
        self._add([found.features.contiguous(), found.logits, labels], x, positions)

    def _add(self, columns: list[Tensor], x: Tensor, positions: NDArray) -> None:
        if self._keep_bytes and self._projected is None:
            flat = x.flatten(1).float()
            with torch.autocast(flat.device.type, enabled=False):
                columns.append(flat @ _directions(flat.shape[1], flat.device))
        self._pending.append((columns, positions))
        self._pending_rows += len(positions)
        if self._pending_rows >= CHUNK_ROWS:
            self._flush()

    def give_up(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.sample = self.counts = None

    def close(self, size: int | None = None) -> None:
        """`size` is the number of examples that there turned out to be."""
        self._flush()
        self.size = self.size if size is None else size
        if self.sample and size is not None:
            self.sample = Sample(*(getattr(self.sample, field.name)[:size] for field in fields(Sample)))
        if self.n != self.size:
            self.give_up(f"The evaluation predicted {self.n} of the split's {self.size} examples.")
        if self._each:
            each = np.concatenate(self._each, 1)
            self.losses, self.errors, self.leads, self.doubts = each[1:, each[0].argsort(kind="stable")]
        self._each, self._totals, self.spare = [], {}, None

    def _flush(self) -> None:
        pending, self._pending, self._pending_rows = self._pending, [], 0
        if not pending or self.reason:
            return
        batches, positions = zip(*pending, strict=True)
        features, logits, labels, *projected = (
            torch.cat(column).detach().cpu() for column in zip(*batches, strict=True)
        )
        logits = F.pad(logits, (1, 0)) if (binary := logits.shape[1] == 1) else logits
        self.n_classes = n_classes = logits.shape[1]
        if labels.ndim != 1 or labels.is_floating_point():
            return self.give_up("The hook needs one class for each example.")
        if labels.min() < 0 or labels.max() >= n_classes:
            raise UserError(f"A label lies outside the model's {n_classes} classes.")
        outputs = Outputs(logits.T.double().contiguous().T, labels.long(), features, self.weight, binary)
        if not (outputs.logits.sum().isfinite() and (self.headless or outputs.curvature.isfinite().all())):
            return self.give_up(DIVERGED)
        self._count(outputs, places := np.concatenate(positions))
        for name, total in self._totals.items():
            try:
                self._sums[name] += float(total(outputs))
            except Exception as error:  # which costs that measure alone
                self._failures[name] = describe(error)
        if self._keep_bytes:
            self._keep([features.float(), logits.float(), outputs.labels, *projected], places)

    def _count(self, outputs: Outputs, positions: NDArray) -> None:
        by_class, p, labels = outputs.logits.T, outputs.p.numpy(), outputs.labels.numpy()
        top, predicted = by_class.max(0)
        wrong, confidence = predicted.numpy() != labels, p.max(1)
        bins = np.ceil(confidence * CONFIDENCE_BINS).astype(int).clip(1, CONFIDENCE_BINS) - 1
        self.bins += [np.bincount(bins, weights, CONFIDENCE_BINS) for weights in (None, ~wrong, confidence)]
        self.counts = self.counts or Counts(self.n_classes, *self._counted)
        self.counts.add(labels, predicted.numpy(), positions)
        leads = (top - by_class.scatter(0, predicted[None], -torch.inf).amax(0)).numpy()
        self._each.append(np.stack([positions, outputs.losses.numpy(), wrong, leads, (p * complements(p)).sum(1)]))
        self.n += len(labels)

    def _keep(self, columns: list[Tensor], positions: NDArray) -> None:
        arrays = [column.numpy() for column in columns]
        if self.sample is None:
            row_bytes = sum(array[0].nbytes for array in arrays[:3]) + 12  # and three projections
            rows = max(1, int(self.size * min(1, self._keep_bytes / row_bytes)))
            empty = [np.empty((rows, *array.shape[1:]), array.dtype) for array in arrays]
            if self.spare is not None and self.spare.shape == empty[0].shape:
                empty[0] = self.spare
            self.sample = Sample(*(empty if self._projected is None else [*empty, self._projected[:rows]]))
        wanted = positions < len(self.sample.labels)
        chosen = slice(None) if wanted.all() else wanted
        for field, array in zip(fields(Sample), arrays, strict=False):
            getattr(self.sample, field.name)[positions[chosen]] = array[chosen]

    def mean(self, name: str) -> float:
        """The mean of one of its `totals`."""
        if name in self._failures:
            raise RunFailed(self._failures[name])
        return self._sums[name] / self.n

    def bounded(self, loss: str) -> NDArray:
        """Each example's loss, under one of the two that the bounds take."""
        return self.errors if loss == "zero_one" else self.losses.clip(0, np.log(self.n_classes))

    def class_totals(self) -> dict[str, list] | None:
        """The split's part of a row of classes.jsonl."""
        if not self.counts:
            return None
        n, right, confidence = self.bins
        bins = {"bin_n": n.astype(int), "bin_right": right.astype(int), "bin_confidence": confidence.round(3)}
        totals = {name: getattr(self.counts, name) for name in ("n", "right", "predicted")}
        return {name: values.tolist() for name, values in (totals | bins).items()}
