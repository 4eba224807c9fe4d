"""Flat-minima training, as wrappers around any object with `update` and `predict`."""

from domainbed_sharp.algorithms.averaging import Averager
from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.two_pass import TwoPassRule

__all__ = ["Averager", "HParam", "TwoPassRule"]
