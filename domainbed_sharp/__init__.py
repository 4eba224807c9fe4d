"""Flat-minima algorithms, sharpness and out-of-domain bounds for DomainBed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"
__all__ = ["UserError", "load_model", "load_results", "measure", "open_run", "sharpness"]

# Resolved on first use, so that reading results never pays for importing torch.
_HOMES = {
    "UserError": "errors",
    "load_model": "trained.model",
    "load_results": "results.analysis.frame",
    "measure": "measures.any_model",
    "open_run": "trained.run",
    "sharpness": "measures.any_model",
}

if TYPE_CHECKING:
    from domainbed_sharp.errors import UserError
    from domainbed_sharp.measures.any_model import measure, sharpness
    from domainbed_sharp.results.analysis.frame import load_results
    from domainbed_sharp.trained.model import load_model
    from domainbed_sharp.trained.run import open_run


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
