"""The networks that `timm:NAME` names."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.errors import UserError, describe
from domainbed_sharp.records.fingerprints import contents_print
from domainbed_sharp.state.isolation import forked_generators

LARGEST_OWN_SIDE = 384  # a model made for more, as DINOv2 is for 518, gets the dataset's size unless image_size says so
_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".tar")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin", "open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def _configuration(spec: str) -> dict[str, Any]:
    import timm

    name = spec.removeprefix("timm:")
    known = None if ":" in name else timm.models.get_pretrained_cfg(name)
    return known.to_dict() if known else _built_configuration(name, stored_print(spec) if ":" in name else None)


@cache
def _built_configuration(name: str, files: str | None) -> dict[str, Any]:
    with forked_generators():  # or only the first run of a process would draw this network's numbers
        return _create(name, pretrained=False).pretrained_cfg


def stored_print(spec: str) -> str | None:
    """A fingerprint of the files that its weights are read from, or None while they have not been downloaded."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    source, _, place = spec.removeprefix("timm:").partition(":")
    if source == "local-dir":
        found: list[Any] = sorted(path for path in Path(place).glob("*") if path.suffix in _SUFFIXES)
    elif repository := place or getattr(timm.models.get_pretrained_cfg(source), "hf_hub_id", None):
        name, _, revision = repository.partition("@")
        cached = (try_to_load_from_cache(name, file, revision=revision or None) for file in _HUB_FILES)
        found = [path for path in cached if isinstance(path, str)][:1]
    else:
        return "by name"
    return contents_print([(str(path), None) for path in found])[:12] if found else None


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
