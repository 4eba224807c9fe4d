"""A user's own network, which `python:MODULE:FUNCTION` names."""

import os
import re
import sys
from importlib import import_module
from pathlib import Path

from torch import nn

from domainbed_sharp.errors import UserError, describe
from domainbed_sharp.networks.source import Built, Request, Source

Trust = bool | str  # in any code, in none, or only in the backbone of this name


class PythonModule(Source):
    form = "python:MODULE:FUNCTION"

    @property
    def function(self) -> str:
        return self.name.partition(":")[2]

    def problems(self) -> list[str]:
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", self.name):
            return [f'Name a module and a function, as in "python:my_models:build", not "python:{self.name:.80}".']
        return []

    def file(self) -> tuple[Path, Path] | None:
        """The folder that it would be imported from, and its file. Nothing is imported."""
        parts = self.name.partition(":")[0].split(".")
        for root in map(Path, [os.getcwd(), *filter(None, sys.path)]):
            for path in (root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")):
                if path.is_file():
                    return root, path
        return None

    def build(self, request: Request) -> Built:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as under `python -m`
        try:
            network = getattr(import_module(self.name.partition(":")[0]), self.function)()
        except Exception as error:
            raise UserError(
                f"python:{self.name} failed: {describe(error)}. The module must be in the current folder or on "
                "PYTHONPATH, and the function must take no arguments."
            ) from error
        if not isinstance(network, nn.Module):
            raise UserError(f"python:{self.name} must return a torch.nn.Module, not a {type(network).__name__}.")
        return Built(network.cpu(), classifies=bool(request.n_classes))


def check_trusted(spec: object, trusted: Trust) -> None:
    """Refuse a backbone that only a run folder names, unless the user trusts it."""
    if str(spec).startswith("python:") and trusted not in (True, spec):
        raise UserError(
            f"This run's network is built by {spec!r:.200}, and opening it would run that code. If you trust it, "
            "add --trust_code, or trust_code=True in Python."
        )
