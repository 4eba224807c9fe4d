"""The networks that `timm:NAME` names."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.errors import UserError, describe

LARGEST_OWN_SIDE = 384  # a model made for more, as DINOv2 is for 518, gets the dataset's size unless image_size says so


@cache
def _configuration(spec: str) -> dict[str, Any]:
    import timm

    name = spec.removeprefix("timm:")
    known = None if ":" in name else timm.models.get_pretrained_cfg(name)
    return known.to_dict() if known else _create(name, pretrained=False).pretrained_cfg


def own_inputs(spec: str) -> tuple[int | None, list[float], list[float]]:
    """The side, the means and the deviations of the pictures that a timm model was trained on."""
    found = _configuration(spec)
    side = found["input_size"][-1]
    return side if side <= LARGEST_OWN_SIDE else None, list(found["mean"]), list(found["std"])


def timm_network(spec: str, input_shape: Sequence[int], pretrained: bool = True) -> Any:
    name, found, size = spec.removeprefix("timm:"), _configuration(spec), tuple(input_shape[1:])
    options = {"pretrained": pretrained, "num_classes": 0, "in_chans": input_shape[0]}
    if not found.get("fixed_input_size") or size == tuple(found["input_size"][1:]):
        return _create(name, **options)
    with suppress(UserError):
        network = _create(name, img_size=size if size[0] != size[1] else size[0], **options)
        output_width(network, name, input_shape)
        return network
    # It cannot be built for this size, so its inputs are resized.
    network = _create(name, **options)
    network.register_forward_pre_hook(partial(_resized, tuple(found["input_size"][1:])))
    return network


def _resized(size: tuple[int, ...], network: nn.Module, args: tuple) -> Tensor:
    return nn.functional.interpolate(args[0], size, mode="bilinear", antialias=True)


def _create(name: str, **options: Any) -> Any:
    import timm

    try:
        return timm.create_model(name, **options)
    except Exception as error:
        raise UserError(
            f"timm could not load {name!r} ({describe(error)}). Check the name; its weights come from "
            "huggingface.co, so the first use needs a network."
        ) from error


@torch.no_grad()
def output_width(network: nn.Module, name: str, input_shape: Sequence[int]) -> int:
    try:
        return network.eval()(torch.zeros(1, *input_shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{name} cannot take inputs of shape {tuple(input_shape)} ({error}). Choose another model."
        ) from error
