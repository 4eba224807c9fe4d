"""A network in the form of the featurizer that DomainBed's algorithms expect."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.frozen import Frozen
from domainbed_sharp.networks.plan import chosen_backbone
from domainbed_sharp.networks.recomputing import twice_differentiable, without_reentrance
from domainbed_sharp.networks.source import Request, output_width, tensor_of
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.networks.stand_in import StandIn
from domainbed_sharp.networks.trained_weights import fit_to
from domainbed_sharp.store.description import NEW_NETWORK, Network


def check_takes(name: str, input_shape: Sequence[int]) -> None:
    if name != "mlp" and not name.startswith("python:") and len(input_shape) != 3:
        raise UserError(f'The backbone {name!r} takes images, not shape {input_shape}. Use "mlp".')


class Backbone(nn.Module):
    """A featurizer with `n_outputs`, and with an `activation` that an algorithm may set."""

    def __init__(
        self,
        input_shape: Sequence[int],
        hparams: Mapping[str, Any],
        pretrained: bool = True,
        quick_gelu: bool | None = None,
        kept: Network = NEW_NETWORK,
    ) -> None:
        super().__init__()
        check_takes(name := chosen_backbone(hparams) or "mlp", input_shape)
        source = source_of(name, kept)
        assert source
        self.freeze_bn = bool(hparams.get("freeze_bn"))
        self.dropout: nn.Module = nn.Dropout(hparams.get("resnet_dropout", 0.0)) if source.dropout else nn.Identity()
        built = source.build(Request(tuple(input_shape), pretrained, quick_gelu=quick_gelu))
        self.network, self.n_outputs = built.network, built.width or output_width(built.network, name, input_shape)
        self.activation: nn.Module = nn.Identity()
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        with twice_differentiable(self.training):
            return self.activation(self.dropout(self.network(x)))

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if self.freeze_bn:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self


class Tuned(Backbone):
    """A network that is given, of which a part may be `frozen`. Its copies share that part."""

    def __init__(
        self, network: nn.Module, n_outputs: int, dropout: nn.Module, freeze_bn: bool, normalise: bool, frozen: Frozen
    ) -> None:
        nn.Module.__init__(self)
        self.network, self.n_outputs, self.dropout, self.activation = network, n_outputs, dropout, nn.Identity()
        self.freeze_bn, self.normalise, self.frozen = freeze_bn, normalise, frozen
        # Algorithms give an optimiser their featurizer's parameters, or differentiate by its output. This holds none.
        self.anchor = None if list(network.parameters()) else nn.Parameter(torch.zeros(0))
        if frozen.tensors:
            self.register_buffer("base_print", torch.tensor(list(bytes.fromhex(frozen.fingerprint))).float())
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        frozen = self.frozen
        output = x.output_of(frozen) if isinstance(x, StandIn) and frozen.is_intact(self.network) else None
        frozen.met_pictures |= output is None and self.training
        with without_reentrance() if frozen.tensors else nullcontext(), twice_differentiable(self.training):
            features = tensor_of(self.network(x)) if output is None else frozen.finish(self.network, output)
        features = self.dropout(features if self.anchor is None else features + self.anchor.sum())
        return self.activation(F.normalize(features, dim=1) if self.normalise else features)

    def train(self, mode: bool = True) -> "Tuned":
        super().train(mode)
        for name, module in self.network.named_modules():
            module.training = module.training and name not in self.frozen.modules
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for tensor in self.frozen.tensors.values():
            tensor.data = fn(tensor.data)
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tuned":
        memo.update({id(each): each for each in (self.frozen, *self.frozen.tensors.values())})
        memo[id(self)] = twin = type(self).__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Rounded, since Fish and ERM++ do arithmetic on whole state dicts.
        given = state.get(f"{prefix}base_print")
        if given is not None and self.frozen.tensors and stored_fingerprint(given) != self.frozen.fingerprint:
            raise UserError(
                "This model was trained on other base weights than those that its `backbone` and `weights` give now, "
                "and its file holds only what was trained. Put those back, or the sweep's folder .dbsharp/bases."
            )
        fit_to(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)


def stored_fingerprint(stored: Tensor) -> str:
    return bytes(stored.round().int().tolist()).hex()
