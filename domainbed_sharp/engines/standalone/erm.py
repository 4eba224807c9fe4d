"""Empirical risk minimisation, the standalone engine's one base algorithm."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.algorithms.hparams import HParam, uniform
from domainbed_sharp.algorithms.interface import Minibatches, inputs_and_labels
from domainbed_sharp.data.backbones import Backbone

PRETRAINED: ContextVar[bool] = ContextVar("pretrained", default=True)

# DomainBed's defaults and ranges, by the dataset that ours is like.
SEARCH_SPACES = {
    "RotatedMNIST": (
        HParam("lr", 1e-3, uniform(10**-4.5, 10**-2.5, log=True)),
        HParam("weight_decay", 0.0),
        HParam("batch_size", 64, lambda r: int(2 ** r.uniform(3, 9))),
    ),
    "PACS": (
        HParam("lr", 5e-5, uniform(1e-5, 10**-3.5, log=True)),
        HParam("weight_decay", 0.0, uniform(1e-6, 1e-2, log=True)),
        HParam("batch_size", 32, lambda r: int(2 ** r.uniform(3, 5.5))),
    ),
}
EVERY_DATASET = (
    HParam("data_augmentation", True),
    HParam("class_balanced", False),
    HParam("freeze_bn", False),
    HParam("resnet_dropout", 0.0, (0.0, 0.1, 0.5)),
)


class ERM(nn.Module):
    def __init__(self, input_shape: Sequence[int], n_classes: int, n_domains: int, hparams: dict[str, Any]) -> None:
        super().__init__()
        self.hparams = hparams
        self.featurizer = Backbone(input_shape, hparams, PRETRAINED.get())
        self.classifier = nn.Linear(self.featurizer.n_outputs, n_classes)
        self.optimizer = torch.optim.Adam(self.parameters(), hparams["lr"], weight_decay=hparams["weight_decay"])

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        x, y = inputs_and_labels(minibatches)
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.predict(x), y)
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x: Tensor) -> Tensor:
        return self.classifier(self.featurizer(x))
