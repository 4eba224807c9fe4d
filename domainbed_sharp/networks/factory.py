"""Making the featurizers and the heads of one run, as its plan asks."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.errors import UserError
from domainbed_sharp.networks import heads, lora
from domainbed_sharp.networks.backbone import Backbone, Tuned, check_takes
from domainbed_sharp.networks.frozen import Frozen
from domainbed_sharp.networks.plan import Plan
from domainbed_sharp.networks.source import Built, Request, output_width
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.networks.timm_models import QUICK_GELU
from domainbed_sharp.networks.tuning import freeze
from domainbed_sharp.networks.weight_files import load_into, read_weights
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.state.weights import read_safely
from domainbed_sharp.store import files, locks
from domainbed_sharp.store.description import NEW_NETWORK, Network

Native = Callable[[], nn.Module]  # builds what the catalogue itself would


class Networks:
    """A network is built once, and an algorithm that asks for several, as Fish does at each step, gets copies.

    Without `pretrained` only the layers are built, and nothing is downloaded. A `base` then holds the frozen weights.
    """

    def __init__(
        self, hparams: Mapping[str, Any], pretrained: bool = True, base: Path | None = None, kept: Network = NEW_NETWORK
    ) -> None:
        self.plan, self.source = Plan.of(hparams), source_of(Plan.of(hparams).backbone, kept)
        self.classes: Sequence[str] = ()  # set these before an algorithm is built
        self.saved: Mapping[str, Tensor] | None = None  # the state that will be loaded, if any
        self.n_featurizers = self.n_heads = 0
        self.pretrained, self._hparams, self._base, self._kept = pretrained, hparams, base, kept
        self._template: Tuned | None = None
        self._head: nn.Module | None = None

    @property
    def frozen(self) -> Frozen:
        return self._template.frozen if self._template else Frozen()

    @property
    def _quick_gelu(self) -> bool | None:
        return None if self.saved is None else any(name.endswith(QUICK_GELU) for name in self.saved)

    def featurizer(
        self, input_shape: Sequence[int], hparams: Mapping[str, Any], native: Native | None = None
    ) -> nn.Module:
        self.n_featurizers += 1
        if self.plan.is_plain:
            own = native if not self.source else None
            return own() if own else Backbone(input_shape, hparams, self.pretrained, self._quick_gelu, self._kept)
        if self._template is None:
            self._template = self._build(tuple(input_shape), native)
        return copy.deepcopy(self._template)

    def classifier(self, n_inputs: int, n_outputs: int, native: Native) -> nn.Module:
        if (
            self._template is None
            or self._head is None
            or (n_inputs, n_outputs) != (self._template.n_outputs, len(self.classes))
        ):
            return native()
        self.n_heads += 1
        return copy.deepcopy(self._head)

    def _build(self, shape: tuple[int, ...], native: Native | None) -> Tuned:
        plan, name = self.plan, self.plan.backbone or "the checkout's network"
        if plan.has_text_head and self.saved is None:
            heads.check_named(self.classes)
        weights: dict[str, Tensor] | None = None
        if plan.weights:  # a saved model no longer needs the file
            weights = read_weights(plan.weights) if self.pretrained or self.saved is None else {}
        with forked_generators():
            built, dropout, freeze_bn = self._network(shape, native, weights)
            left = load_into(built.network, weights, len(self.classes)) if weights and not built.loaded else {}
            width = output_width(built.network, name, shape)
            if plan.head == "own":
                self._head = self._own_head(built, shape, width, left)
                width = output_width(built.network, name, shape)
            elif plan.has_text_head:
                self._head = heads.TextHead(self._text_rows(built, width), fixed=plan.head == "fixed_text")
            if plan.tune.startswith("lora") and self.saved is None:
                lora.check_layout(built.network, shape)
        frozen = freeze(built.network, plan.tune, shape)
        if self._base:
            for key, value in read_safely(self._base).items():
                frozen.tensors.get(key, value).copy_(value)
        return Tuned(built.network, width, dropout, freeze_bn, plan.has_text_head, frozen)

    def _network(self, shape: tuple[int, ...], native: Native | None, weights: Any) -> tuple[Built, nn.Module, bool]:
        """The network with its dropout, and whether its BatchNorm is frozen."""
        source = self.source or (None if native else source_of("mlp"))
        if source is None and native:
            return _unwrapped(native(), shape)
        assert source
        check_takes(self.plan.backbone or "mlp", shape)
        own = len(self.classes) if self.plan.head == "own" else None
        dropout = nn.Dropout(self._hparams.get("resnet_dropout", 0.0)) if source.dropout else nn.Identity()
        return (
            source.build(Request(shape, self.pretrained, own, weights, self._quick_gelu, self.plan.has_text_head)),
            dropout,
            bool(self._hparams.get("freeze_bn")),
        )

    def _own_head(self, built: Built, shape: tuple[int, ...], width: int, left: dict[str, Tensor]) -> nn.Module:
        if not built.classifies and self.saved is not None:
            found = next(
                name for name, value in self.saved.items() if getattr(value, "shape", ()) == (len(self.classes), width)
            )
            return nn.Linear(width, len(self.classes), found.removesuffix("weight") + "bias" in self.saved)
        if not built.classifies:
            return heads.head_among(left, width, len(self.classes))
        if width != len(self.classes):
            raise UserError(
                f'The head "own" keeps the classifier of {self.plan.backbone}, which has {width} classes, and the '
                f"dataset has {len(self.classes)}. Give the `weights` of a model that was trained on these classes."
            )
        return heads.split_off_head(built.network, shape)

    def _text_rows(self, built: Built, width: int) -> Tensor:
        if self.saved is not None or not self.pretrained:
            return torch.zeros(len(self.classes), width)
        assert built.embed_text
        return built.logit_scale * heads.class_embeddings(built.embed_text, self.classes, self.plan.prompts)

    def keep_base(self, sweep: Path) -> None:
        """Frozen weights that cannot be found again by name are kept once for the whole sweep."""
        if not self.frozen.tensors or (self.source and self.source.is_found_by_name and not self.plan.weights):
            return
        path = base_file(sweep, self.frozen.fingerprint)
        with locks.holding(path.with_suffix(".lock"), patience=math.inf):
            if not path.exists():
                with files.replacing(path) as aside:
                    torch.save({name: tensor.cpu() for name, tensor in self.frozen.tensors.items()}, aside)


def base_file(sweep: Path, fingerprint: str) -> Path:
    return sweep / ".dbsharp" / "bases" / f"{fingerprint}.pt"


@torch.no_grad()
def _unwrapped(featurizer: Any, shape: tuple[int, ...]) -> tuple[Built, nn.Module, bool]:
    """DomainBed's own featurizer is a network followed by dropout, which must not be frozen with it."""
    featurizer.train()
    freeze_bn = any(isinstance(module, _BatchNorm) and not module.training for module in featurizer.modules())
    inner, dropout = getattr(featurizer, "network", None), getattr(featurizer, "dropout", None)
    featurizer.eval()
    if isinstance(inner, nn.Module) and isinstance(dropout, nn.Dropout):
        x = torch.rand(1, *shape)
        if (found := inner(x)).shape == (expected := featurizer(x)).shape and found.equal(expected):
            return Built(inner), dropout, freeze_bn
    return Built(featurizer), nn.Identity(), freeze_bn
