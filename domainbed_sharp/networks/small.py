"""Two small networks that are trained from random weights."""

import math

from torch import nn

from domainbed_sharp.networks.source import Built, Request, Source

MLP_WIDTH, CNN_WIDTH = 256, 64


class Mlp(Source):
    form, dropout = "mlp", False

    def build(self, request: Request) -> Built:
        return Built(_mlp(math.prod(request.input_shape)), width=MLP_WIDTH)


class Cnn(Source):
    form, dropout = "cnn", False

    def build(self, request: Request) -> Built:
        return Built(_cnn(request.input_shape[0]), width=CNN_WIDTH)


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
    for n_in, n_out, stride in ((channels, 16, 2), (16, 32, 2), (32, CNN_WIDTH, 1)):
        layers += [nn.Conv2d(n_in, n_out, 3, stride, padding=1), nn.BatchNorm2d(n_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
