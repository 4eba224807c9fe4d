"""DomainBed's augmentation and our two ways to apply it: time on one core, and how much fine detail each keeps.

    python benchmarks/augmentation_cost.py DATA_DIR

Decoding is left out. Detail is the mean absolute difference between neighbouring pixels, as a share of DomainBed's.
The large pictures are tiled from those of PACS, so they have detail down to single pixels.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from domainbed_sharp.data import augmentation
from domainbed_sharp.data.transforms import SIDE, normalised, standard_transform


def theirs(pictures, pixels, drawn):
    return torch.stack(list(map(standard_transform(augment=True), pictures)))


def by_pillow(pictures, pixels, drawn):
    return normalised(
        torch.from_numpy(np.stack(list(map(augmentation.augment_one, pixels, drawn)))).permute(0, 3, 1, 2)
    )


def by_torch(pictures, pixels, drawn):
    batches = zip(
        torch.from_numpy(pixels).permute(0, 3, 1, 2).split(16), torch.from_numpy(drawn).split(16), strict=True
    )
    return torch.cat([normalised(augmentation.augment_batch(*batch)) for batch in batches])


torch.set_num_threads(1)
torch.manual_seed(0)
paths = sorted(Path(sys.argv[1], "PACS").glob("*/*/*"))
small = [Image.open(path).convert("RGB") for path in paths[:: max(1, len(paths) // 280)]]
large = [Image.fromarray(np.tile(picture, (2, 3, 1))[:400, :560]) for picture in small]
for pictures in (small, large):
    pixels = np.stack([picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR) for picture in pictures])
    drawn, full = augmentation.draw(np.array([picture.size for picture in pictures]), 0), None
    for way in (theirs, by_pillow, by_torch):
        began = time.process_time()
        x = way(pictures, pixels, drawn)
        each = 1000 * (time.process_time() - began) / len(x)
        detail = x.diff(dim=2).abs().mean() + x.diff(dim=3).abs().mean()
        full = full or detail
        print(f"{pictures[0].size} {way.__name__:10} {each:4.1f} ms a picture, {detail / full:.0%} of the detail")
