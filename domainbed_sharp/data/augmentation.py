"""DomainBed's augmentation, with the draws made apart from applying them.

The draws come from a CPU generator, so they are the same on every device. Pillow applies them one picture at a
time, which is the faster way on a CPU, and torch applies them to a whole batch on a GPU. Both crop a picture
that was already resized to a square, with a box drawn for its original shape, and they interpolate cubically to
make up for the second resizing.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from torch import Tensor
from torch.nn import functional as F

from domainbed_sharp.data.transforms import CROP_AREA, CROP_RATIO, GREY_SHARE, JITTER

# The columns of a picture's draw. The box is left, top, width and height, as shares of the picture.
BOX, FLIP, GREY, ORDER, AMOUNTS = slice(0, 4), 4, 5, slice(6, 10), slice(10, 14)
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
_TRIES = 10


def draw(sizes: NDArray, seed: int) -> NDArray:
    """A row of draws for each picture. `sizes` holds their original widths and heights."""
    generator, n = np.random.default_rng(seed), len(sizes)
    whole = sizes.astype(np.float64)
    area = whole.prod(1)[:, None] * generator.uniform(*CROP_AREA, (n, _TRIES))
    ratio = np.exp(generator.uniform(math.log(CROP_RATIO[0]), math.log(CROP_RATIO[1]), (n, _TRIES)))
    tries = np.sqrt(np.stack([area * ratio, area / ratio], 2)).round()
    fits = ((tries > 0) & (tries <= whole[:, None])).all(2)
    # The first box that fits lies anywhere. If none does, the largest one of an allowed shape lies in the centre.
    found = fits.any(1, keepdims=True)
    box = np.where(
        found, tries[np.arange(n), fits.argmax(1)], np.minimum(whole, (whole[:, ::-1] * CROP_RATIO[1]).round())
    )
    corner = np.where(found, np.floor(generator.random((n, 2)) * (whole - box + 1)), (whole - box) // 2)
    switches = generator.random((n, 2)) < [0.5, GREY_SHARE]
    order, amounts = (
        generator.random((n, 4)).argsort(1),
        generator.uniform(-JITTER, JITTER, (n, 4)) + np.array([1, 1, 1, 0]),
    )
    return np.hstack([corner / whole, box / whole, switches, order, amounts], dtype=np.float32)


def augment_one(pixels: NDArray, drawn: NDArray) -> NDArray:
    """side × side × 3 bytes in, and out."""
    side = len(pixels)
    left, top, width, height = (side * drawn[BOX]).tolist()
    box = left, top, min(side, left + width), min(side, top + height)
    picture = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC, box)
    if drawn[FLIP]:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for change in drawn[ORDER].astype(int):
        amount = float(drawn[AMOUNTS][change])
        if change == HUE:
            turned = [(level + int(amount * 255)) % 256 for level in range(256)]
            picture = picture.convert("HSV").point([*turned, *range(256), *range(256)]).convert("RGB")
        else:
            picture = _ENHANCERS[change](picture).enhance(amount)
    return np.asarray(picture.convert("L").convert("RGB") if drawn[GREY] else picture)


def augment_batch(pixels: Tensor, drawn: Tensor) -> Tensor:
    """n × 3 × side × side bytes in, levels out. Nothing here waits for the device."""
    left, top, width, height = drawn[:, BOX].unbind(1)
    zero, across = torch.zeros_like(left), width * (1 - 2 * drawn[:, FLIP])
    maps = torch.stack([across, zero, 2 * left + width - 1, zero, height, 2 * top + height - 1], 1).view(-1, 2, 3)
    grid = F.affine_grid(maps, list(pixels.shape), align_corners=False)
    x = F.grid_sample(pixels.float(), grid, "bicubic", "border", align_corners=False).round_().clamp_(0, 255)

    # Each picture has its own order. The hue is turned once for all, between two rounds of the other changes.
    order, amounts = drawn[:, ORDER], drawn[:, AMOUNTS]
    hue_place = (order == HUE).float().argmax(1)
    for after, place in [(False, 0), (False, 1), (False, 2), (True, 1), (True, 2), (True, 3)]:
        if (after, place) == (True, 1):
            x = _turn_hue(x, amounts[:, HUE]).round_()
        change, due = order[:, place], hue_place < place if after else hue_place > place
        x = _blend(x, change, torch.where(due, amounts.gather(1, change.long()[:, None])[:, 0], 1))
    return torch.where(_each(drawn[:, GREY]) > 0, _grey(x), x)


def _each(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()


def _blend(x: Tensor, change: Tensor, factor: Tensor) -> Tensor:
    """Move away from black, from the mean grey or from each pixel's grey. Pillow rounds the result down."""
    grey = _grey(x)
    base = grey * _each(change == SATURATION) + grey.mean((2, 3), keepdim=True).round_() * _each(change == CONTRAST)
    return torch.addcmul(base * _each(1 - factor), x, _each(factor)).floor_().clamp_(0, 255)


def _turn_hue(x: Tensor, turn: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    top = x.amax(1, keepdim=True)
    chroma = top - x.amin(1, keepdim=True)
    sixths = torch.where(green == top, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == top, green - blue, sixths) / chroma.clamp_min(1) + _each(6 * turn)
    phases = torch.cat([sixths + 5, sixths + 3, sixths + 1], 1) % 6
    return top - chroma * torch.minimum(phases, 4 - phases).clamp_(0, 1)
