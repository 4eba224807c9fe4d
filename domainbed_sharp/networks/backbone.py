"""The networks that the `backbone` and `frozen_features` hyper-parameters name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.networks.timm_models import output_width, stored_print, timm_network
from domainbed_sharp.records.fingerprints import Fingerprints

MLP_WIDTH = 256


def chosen_backbone(hparams: Mapping[str, Any]) -> str | None:
    """The backbone that the hyper-parameters ask for, or None to leave the choice to the catalogue."""
    return hparams.get("backbone") or ("mlp" if hparams.get("frozen_features") else None)


def pretrained_prints(hparams: Mapping[str, Any]) -> Fingerprints:
    spec = hparams.get("frozen_features") or hparams.get("backbone")
    found = stored_print(spec) if isinstance(spec, str) and spec.startswith("timm:") else None
    return {f"the checkpoint of {spec}": found} if found else {}


def frozen_prints(hparams: Mapping[str, Any]) -> Fingerprints:
    """Of a network that stays part of the model without being in its file."""
    return pretrained_prints(hparams) if hparams.get("frozen_features") else {}


def backbone_problems(hparams: Mapping[str, Any]) -> list[str]:
    found = []
    for key, plain in (("backbone", ("mlp", "cnn")), ("frozen_features", ())):
        value = hparams.get(key)
        if value is None or value in plain:
            continue
        if not (isinstance(value, str) and value.startswith("timm:")):
            forms = " or ".join(f'"{form}"' for form in (*plain, "timm:NAME"))
            found.append(f"The hyper-parameter {key} must be {forms}, not {value!r}.")
            continue
        import timm

        name = value.removeprefix("timm:")
        if ":" not in name and not timm.is_model(name):  # a colon names a hub or a local folder
            found.append(unknown("timm model", name, timm.list_models()).split(" Choose from")[0])
    if hparams.get("frozen_features") and chosen_backbone(hparams) != "mlp":
        found.append("frozen_features puts an MLP on cached features, so leave `backbone` unset.")
    return found


class Backbone(nn.Module):
    """A featurizer as DomainBed's algorithms expect one: it has `n_outputs` and an `activation` to set."""

    def __init__(self, input_shape: Sequence[int], hparams: Mapping[str, Any], pretrained: bool = True) -> None:
        super().__init__()
        name = chosen_backbone(hparams) or "mlp"
        if name != "mlp" and len(input_shape) != 3:
            raise UserError(f'The backbone {name!r} takes images, not shape {input_shape}. Use "mlp".')
        self.freeze_bn = bool(hparams.get("freeze_bn"))
        self.dropout: nn.Module = nn.Identity()
        if name == "mlp":
            self.network, self.n_outputs = _mlp(math.prod(input_shape)), MLP_WIDTH
        elif name == "cnn":
            self.network, self.n_outputs = _cnn(input_shape[0]), 64
        else:
            self.network = timm_network(name, input_shape, pretrained)
            self.n_outputs = output_width(self.network, name, input_shape)
            self.dropout = nn.Dropout(hparams.get("resnet_dropout", 0.0))
        self.activation: nn.Module = nn.Identity()
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.dropout(self.network(x)))

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if self.freeze_bn:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self


def _mlp(n_inputs: int) -> nn.Module:
    """The network of Zou et al.: three linear layers of width 256 with ReLU between them."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(n_inputs, MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(MLP_WIDTH, MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(MLP_WIDTH, MLP_WIDTH),
    )


def _cnn(channels: int) -> nn.Module:
    """Three convolutions with BatchNorm, for small images; 28 × 28 inputs end in a 7 × 7 map."""
    layers: list[nn.Module] = []
    for n_in, n_out, stride in ((channels, 16, 2), (16, 32, 2), (32, 64, 1)):
        layers += [nn.Conv2d(n_in, n_out, 3, stride, padding=1), nn.BatchNorm2d(n_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
