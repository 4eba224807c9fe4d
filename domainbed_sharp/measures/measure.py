"""The one interface of a measure. The hook, `dbsharp measure` and `measure()` all take it through `Case.columns`."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.measures.network import Batches, Network, Unmeasurable
from domainbed_sharp.measures.readout import Outputs, Readout
from domainbed_sharp.networks.heads import centred
from domainbed_sharp.state.isolation import forked_generators, preserved_weights
from domainbed_sharp.store.quantities import Quantity

T = TypeVar("T")
Need = Literal["logits", "head", "model", "curvature"]
When = Literal["checkpoint", "selected", "request"]
Where = Literal["train", "val", "target", "other"]
EVERYWHERE: tuple[Where, ...] = get_args(Where)
SECOND_LOOK = 2048  # examples of an augmented split that are predicted once more, as they are


class Measure:
    """See docs/reference/extending.md. The first line of a subclass's docstring describes it in `dbsharp list`."""

    quantity: ClassVar[Quantity] = Quantity()  # by default a sharpness: of the sources, and better where it is lower
    needs: ClassVar[Need] = "model"
    when: ClassVar[When] = "request"
    splits: ClassVar[tuple[Where, ...]] = ("train", "target")
    reads_labels: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        for name, values, kind in (
            ("needs", [cls.needs], Need),
            ("when", [cls.when], When),
            ("splits", cls.splits, Where),
        ):
            for value in (each for each in values if each not in get_args(kind)):
                raise UserError(unknown(f"value of {cls.__name__}.{name},", str(value), get_args(kind)))

    def total(self, outputs: Outputs) -> Tensor:
        """The sum over these examples, for a measure that needs "logits" or "head". The measure's value is the mean."""
        raise UserError(f"{type(self).__name__} needs only the {self.needs}, so it must define total(outputs).")

    def __call__(self, model: nn.Module, params: list[nn.Parameter], batches: Batches) -> Any:
        """The value of a measure that needs the "model": a number, or a dict with "value" and others such as "stderr".

        `model(x)` gives logits in evaluation mode. The random generators are seeded, and they and
        `params` are restored afterwards.
        """
        raise UserError(f"{type(self).__name__} needs the model, so it must define __call__(model, params, batches).")

    @property
    def is_free(self) -> bool:
        """Whether the evaluation's own passes are enough for it."""
        return self.needs in ("logits", "head")

    def is_due(self, where: Where, selected: bool) -> bool:
        """`selected` says whether this is the last step, or one that a rule has selected."""
        return where in self.splits and (selected or self.when == "checkpoint")

    def take(self, case: "Case", name: str) -> Any:
        """Its result, in the form that `__call__` gives. None says that it does not apply to this data."""
        if self.is_free:
            return case.readout.mean(name)
        batches = case.once(case.examples.sample)
        params = list(case.network.used(batches[0][0], case.patterns).values())
        with forked_generators(case.seed), preserved_weights(params):
            return _parts(self(case.network.model, params, batches)) | {"n": sum(len(y) for _, y in batches)}


class Examples(NamedTuple):
    """How to get at a split's examples, on the model's device."""

    sample: Callable[[], Batches]  # for the measures that need the "model"
    inputs: Callable[[list[NDArray]], Iterable[Any]]  # a batch for each array of positions, never augmented
    batches: list[NDArray]  # the positions of the evaluation's batches
    separable: bool  # whether an example can be predicted apart from its batch
    most: int  # examples in a pass that is differentiated
    augmented: bool = False  # whether the readout is of other inputs than these


class Effort(NamedTuple):
    """An estimate goes on until its standard error is under the share `tolerance` of it, or for `passes` passes."""

    tolerance: float
    passes: int
    seed: int = 0


AT_CHECKPOINTS, THOROUGH = Effort(math.inf, 1), Effort(0.03, 256)


@dataclass
class Case:
    """One model on one split."""

    readout: Readout
    network: Network
    examples: Examples
    temperature: Callable[[], float]  # which fits the held-out examples
    effort: Effort
    patterns: tuple[str, ...]
    seed: int
    blocks: dict[str, dict[str, float]] = field(default_factory=dict)  # by measure, each block's part of the value
    _kept: dict[tuple, Any] = field(default_factory=dict)

    def once(self, function: Callable[..., T], *arguments: Any) -> T:
        """Do only once the work that several measures share."""
        if (key := (function, *map(id, arguments))) not in self._kept:
            self._kept[key] = function(*arguments)
        return self._kept[key]

    @cached_property
    def plain_logits(self) -> NDArray:
        """The logits of the split's first examples, without augmentation."""
        if self.readout.sample and not self.examples.augmented:
            return self.readout.sample.logits
        batches = (positions for positions in self.examples.batches if positions[0] < SECOND_LOOK)
        with torch.no_grad():
            return torch.cat([self.network.model(x).cpu() for x in self.examples.inputs(list(batches))]).numpy()

    def columns(self, name: str, measure: Measure) -> dict[str, float]:
        """NAME, and NAME_stderr or the like."""
        if reason := self.readout.reason or (self.readout.headless if measure.needs == "head" else None):
            raise Unmeasurable(reason)
        with nullcontext() if measure.is_free else centred(self.network.model):
            parts = _parts(measure.take(self, name))
        if blocks := parts.pop("blocks", None):
            self.blocks[name] = blocks
        return {
            name if part == "value" else f"{name}_{part}": int(value) if part == "n" else float(value)
            for part, value in parts.items()
            if value is not None
        }


def _parts(result: Any) -> dict[str, Any]:
    return dict(result) if isinstance(result, Mapping) else {"value": result}


def totals_of(measures: Mapping[str, Measure]) -> dict[str, Callable[[Outputs], Tensor]]:
    """What a readout has to add up for these measures."""
    return {name: each.total for name, each in measures.items() if type(each).take is Measure.take and each.is_free}


def with_stderr(draws: list[float]) -> dict[str, float]:
    values = torch.tensor(draws, dtype=torch.float64)
    return {"value": values.mean().item(), "stderr": values.std().item() / len(draws) ** 0.5}
