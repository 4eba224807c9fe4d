"""Whether a GPU can be used, and making its arithmetic that of float32."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any

import torch

from domainbed_sharp.errors import UserError

# Since torch 2.9 there are two ways to set TF32, and reading by one raises once the other was used.
if hasattr(torch.backends, "fp32_precision"):
    _TF32: dict[str, Any] = {f"{owner}.fp32_precision": "ieee" for owner in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")}
else:
    _TF32 = {"cuda.matmul.allow_tf32": False, "cudnn.allow_tf32": False}


def _switch(path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return reduce(getattr, owners, torch.backends), name


def tf32_switches() -> list[Any]:
    return [getattr(*_switch(path)) for path in _TF32]


@contextmanager
def switched(switches: dict[str, Any]) -> Iterator[None]:
    """`switches` are named from torch.backends on."""
    with ExitStack() as stack:
        for path, value in switches.items():
            stack.callback(setattr, *_switch(path), getattr(*_switch(path)))
            setattr(*_switch(path), value)
        yield


def without_tf32() -> Any:
    """Turn off TF32, under which cuDNN keeps only 10 bits of each factor on Ampere and later."""
    return switched(_TF32)


def driver_version() -> str:
    with suppress(Exception):
        import ctypes

        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return "no CUDA that can be found"


def check_driver(needed: bool = False) -> None:
    """Refuses where there is a GPU that torch cannot use, or none though one is `needed`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, which only a log would get
        unusable = not torch.cuda.is_available() and (needed or torch.cuda.device_count() > 0)
    if unusable:
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        otherwise = "" if needed else " To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        raise UserError(
            f"torch can use no GPU here, so the work would go to the CPU. The driver has {driver_version()}, and the "
            f"wheel, torch {torch.__version__}, was built for {built}. Install a wheel that fits the driver.{otherwise}"
        )
