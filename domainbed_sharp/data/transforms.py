"""DomainBed's two transforms for photographs: making them, recognising them, and changing their size."""

import copy
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import forked_generators

SIDE = 224
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CROP_AREA, CROP_RATIO, JITTER, GREY_SHARE = (0.7, 1.0), (3 / 4, 4 / 3), 0.3, 0.1
_SIZED = (transforms.Resize, transforms.RandomResizedCrop, transforms.CenterCrop, transforms.RandomCrop)


def standard_transform(augment: bool, side: int = SIDE) -> Any:
    steps: list[Any] = [transforms.Resize((side, side))]
    if augment:
        steps = [
            transforms.RandomResizedCrop(side, CROP_AREA, CROP_RATIO),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(*[JITTER] * 4),
            transforms.RandomGrayscale(GREY_SHARE),
        ]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def recognised(transform: Any) -> tuple[bool, int] | None:
    """(augment, side) if `standard_transform` makes just this transform. Any edit of a fork's gives None."""

    def settings(pipeline: Any) -> list:
        return [(type(step), getattr(step, "__dict__", None)) for step in pipeline.transforms]

    if type(transform) is not transforms.Compose or not transform.transforms:
        return None
    size = getattr(transform.transforms[0], "size", None)
    side = size[0] if isinstance(size, tuple) else SIDE
    for augment in (False, True):
        if repr(settings(transform)) == repr(settings(standard_transform(augment, side))):
            return augment, side
    return None


def normalised(pixels: Tensor) -> Tensor:
    """n × 3 × side × side levels from 0 to 255, as ToTensor and Normalize give them, to the bit."""
    x = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True).div_(255)
    for channel, mean, std in zip(x.unbind(1), MEAN, STD, strict=True):
        channel.sub_(mean).div_(std)
    return x


def resize_dataset(dataset: Any, side: int) -> None:
    """For `image_size`: scale each step that sets a size. The rest of a fork's transform stays as it is."""
    shape = tuple(dataset.input_shape)
    wanted = (shape[0], side, side)
    for env in range(len(dataset)) if shape != wanted else ():
        pictures = dataset[env]
        if len(shape) == 3 and isinstance(getattr(pictures, "transform", None), transforms.Compose):
            pictures.transform = copy.deepcopy(pictures.transform)
            for step in (step for step in pictures.transform.transforms if isinstance(step, _SIZED)):
                sizes = [step.size] if isinstance(step.size, int) else step.size
                scaled = tuple(round(size * side / shape[-1]) for size in sizes)
                step.size = scaled if len(scaled) == 2 else scaled[0]
        with forked_generators():
            if len(pictures) and tuple(pictures[0][0].shape) != wanted:
                raise UserError(
                    f"image_size needs pictures that a torchvision transform resizes, and those of "
                    f"{type(dataset).__name__} keep the shape {shape}. Leave it out."
                )
    dataset.input_shape = wanted
