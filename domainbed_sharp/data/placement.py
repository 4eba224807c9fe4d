"""Keeping data on a GPU where it fits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from domainbed_sharp.errors import UserError

DEVICE_SHARE = 0.25  # of a GPU's memory, which one process may fill with data


def fits(n_bytes: int, held: int, device: str) -> bool:
    """Whether `n_bytes` more may stay on the device, beside the `held` bytes of data that are there."""
    if device == "cpu":
        return False
    free, total = torch.cuda.mem_get_info()
    text = os.environ.get("DBSHARP_DEVICE_GB")
    try:
        limit = float(text) * 1e9 if text else DEVICE_SHARE * total
    except ValueError:
        raise UserError(f"DBSHARP_DEVICE_GB must be a number of gigabytes, such as 4, not {text!r}.") from None
    return held + n_bytes <= limit and n_bytes <= free / 2


def sent(tensor: Tensor, device: str) -> Tensor:
    """Copied to the device without waiting for the work that is queued there."""
    return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory ({error!s:.200}). Data may take a quarter of it: set DBSHARP_DEVICE_GB=0 to "
            "stream it instead. Otherwise lower batch_size or --jobs."
        ) from error
