"""DomainBed's two transforms for photographs: making them, recognising them, and fitting them to a network."""

import copy
from collections.abc import Sequence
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


def is_standard(transform: Any) -> bool:
    """Whether `standard_transform` makes it, up to its size and its normalisation. No other edit of a fork's does."""

    def settings(steps: list) -> str:
        return repr([(type(step), getattr(step, "__dict__", None)) for step in steps])

    if type(transform) is not transforms.Compose or not transform.transforms:
        return False
    *steps, last = transform.transforms
    size = getattr(transform.transforms[0], "size", None)
    usual = standard_transform(is_augmenting(transform), size[0] if isinstance(size, tuple) else SIDE).transforms[:-1]
    return (
        settings(steps) == settings(usual)
        and type(last) is transforms.Normalize
        and len(last.mean) == len(last.std) == 3
    )


def is_augmenting(transform: Any) -> bool:
    """Whether a standard transform augments."""
    return isinstance(transform.transforms[0], transforms.RandomResizedCrop)


def normalised(pixels: Tensor, means: Sequence[float] = MEAN, stds: Sequence[float] = STD) -> Tensor:
    """n × 3 × side × side levels from 0 to 255, as ToTensor and Normalize give them, to the bit."""
    x = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True).div_(255)
    for channel, mean, std in zip(x.unbind(1), means, stds, strict=True):
        channel.sub_(mean).div_(std)
    return x


def _pipelines(dataset: Any) -> list[list]:
    """The steps of each environment's transform, to be edited; or none, if one has no torchvision transform."""
    environments = [dataset[env] for env in range(len(dataset))]
    if not all(isinstance(getattr(each, "transform", None), transforms.Compose) for each in environments):
        return []
    for each in environments:
        each.transform = copy.deepcopy(each.transform)  # which several may share
    return [each.transform.transforms for each in environments]


def _normalising(dataset: Any) -> list[Any]:
    return [step for pipeline in _pipelines(dataset) for step in pipeline if isinstance(step, transforms.Normalize)]


def imagenet_steps(dataset: Any) -> list[Any]:
    """The steps that normalise as for ImageNet. A fork that normalises otherwise has made its own choice."""
    return [step for step in _normalising(dataset) if (list(step.mean), list(step.std)) == (MEAN, STD)]


def expected_inputs(dataset: Any) -> list[str]:
    """A sentence for weights from elsewhere, which do not say what inputs they were trained on."""
    return [
        f"Your network gets RGB pictures of {' × '.join(map(str, dataset.input_shape[1:]))} pixels, scaled from 0 to 1 "
        f"and then normalised with the mean {list(step.mean)} and the deviation {list(step.std)}. If it was trained on "
        "another size, set the hyper-parameter image_size. Convert anything else in a python: backbone."
        for step in _normalising(dataset)[:1]
    ]


def resize_dataset(dataset: Any, side: int) -> None:
    """Scale each step that sets a size to `image_size`. The rest of a fork's transform stays as it is."""
    shape = tuple(dataset.input_shape)
    wanted = (shape[0], side, side)
    if shape == wanted:
        return
    for step in (step for pipeline in _pipelines(dataset) for step in pipeline if isinstance(step, _SIZED)):
        sizes = [step.size] if isinstance(step.size, int) else step.size
        scaled = tuple(round(size * side / shape[-1]) for size in sizes)
        step.size = scaled if len(scaled) == 2 else scaled[0]
    for pictures in (dataset[env] for env in range(len(dataset))):
        with forked_generators():
            if len(pictures) and tuple(pictures[0][0].shape) != wanted:
                raise UserError(
                    f"image_size needs pictures that a torchvision transform resizes, and those of "
                    f"{type(dataset).__name__} keep the shape {shape}. Leave it out."
                )
    dataset.input_shape = wanted


def replace_plain_transforms(dataset: Any, transform: Any) -> None:
    """Replace DomainBed's transform without augmentation in the environments that have it. A fork's own stays."""
    for environment in (dataset[env] for env in range(len(dataset))):
        if is_standard(environment.transform) and not is_augmenting(environment.transform):
            environment.transform = transform
