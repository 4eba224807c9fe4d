"""The interface of a place that networks come from. `sources.py` lists them by the prefix of `backbone`."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from domainbed_sharp.errors import UserError
from domainbed_sharp.store import files
from domainbed_sharp.store.description import NEW_NETWORK, Network
from domainbed_sharp.store.fingerprints import contents_fingerprint

_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".tar")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin", "open_clip_model.safetensors", "open_clip_pytorch_model.bin")
T = TypeVar("T")


class Inputs(NamedTuple):
    """What a network was trained on. Without a `side` it takes the dataset's."""

    side: int | None
    mean: list[float]
    std: list[float]
    transform: Callable[[int], Any] | None = None  # for a side, its own way from a picture to an unaugmented input


@dataclass(frozen=True)
class Request:
    input_shape: tuple[int, ...]
    pretrained: bool = True
    n_classes: int | None = None  # if it is to keep its own classifier
    weights: dict[str, Tensor] | None = None  # which will replace the pretrained ones
    quick_gelu: bool | None = None  # as a saved model was built; None leaves it to the source
    needs_text: bool = False


@dataclass
class Built:
    network: nn.Module
    classifies: bool = False  # whether its outputs are logits, and not features
    embed_text: Callable[[Sequence[str]], Tensor] | None = None
    logit_scale: float = 1.0
    width: int | None = None  # of its outputs, where that is known without running it
    loaded: bool = False  # whether it has taken the request's weights already


class Source(ABC):
    form: ClassVar[str]  # for messages
    dropout: ClassVar[bool] = True  # whether resnet_dropout acts on its features
    configuration_file: ClassVar[str | None] = None  # in a folder or on the hub

    def __init__(self, name: str, kept: Network = NEW_NETWORK) -> None:
        """`kept` is what a run recorded of it, so that it is built again as it was."""
        self.name, self.kept = name, kept

    @abstractmethod
    def build(self, request: Request) -> Built: ...

    def problems(self) -> list[str]:
        return []

    def inputs(self) -> Inputs | None:
        return None

    def full_name(self) -> str:
        """The name with the tag of its pretraining, also where that was left to the default."""
        return self.name

    def hub_repository(self) -> str | None:
        kind, _, place = self.name.partition(":")
        return place if kind in ("hf-hub", "hf_hub") else None

    @property
    def is_found_by_name(self) -> bool:
        """Whether its pretrained weights can be had again on any machine."""
        return not self.name.startswith("local-dir:") and self.hub_repository() is not None

    def _hub_file(self) -> Path | None:
        """The file of its weights, if they are on this machine."""
        from huggingface_hub import try_to_load_from_cache

        name, _, asked = (self.hub_repository() or "").partition("@")
        wanted = product(dict.fromkeys([self.kept.commit or asked, asked]), _HUB_FILES) if name else ()
        cached = (try_to_load_from_cache(name, file, revision=revision or None) for revision, file in wanted)
        return next((Path(path) for path in cached if isinstance(path, str)), None)

    def commit(self) -> str | None:
        """The commit of the hub's repository from which its weights were last fetched."""
        return file.parent.name if (file := self._hub_file()) else None

    def at_its_commit(self, load: Callable[[str | None], T]) -> T:
        """Ask the hub for the recorded commit, or else for today's weights, whose fingerprint shows if they differ."""
        if self.kept.commit:
            with suppress(Exception):
                return load(self.kept.commit)
        return load(None)

    def fingerprint(self) -> str | None:
        """The fingerprint of the files that its weights are read from, or None while there are none on this machine."""
        if self.name.startswith("local-dir:"):
            found = sorted(path for path in Path(self.name.partition(":")[2]).glob("*") if path.suffix in _SUFFIXES)
        else:
            found = [file] if (file := self._hub_file()) else []
        return contents_fingerprint([(str(path), None) for path in found])[:12] if found else None

    def configuration(self) -> dict[str, Any] | None:
        """What describes a network in a folder or on the hub. Its runs keep that, so that they open without either."""
        from huggingface_hub import hf_hub_download

        kind, colon, place = self.name.partition(":")
        if not (colon and self.configuration_file) or self.kept.configuration:
            return self.kept.configuration
        name, _, revision = place.partition("@")
        try:
            local = Path(place, self.configuration_file)
            return files.read_json(
                local if kind == "local-dir" else Path(hf_hub_download(name, local.name, revision=revision or None))
            )
        except Exception as error:
            raise UserError(
                f"Cannot read the {self.configuration_file} of {self.name} ({error!s:.200}). Check the name."
            ) from error

    def mend(self, for_a_folder: str) -> str:
        """What to try when the library cannot load this network."""
        if self.name.startswith("local-dir:"):
            return for_a_folder
        return "Check the name; its weights come from huggingface.co, so the first use needs a network."

    @contextmanager
    def place(self, pretrained: bool, weights: str | None = None) -> Iterator[str]:
        """The name to give its library: that of a folder with the kept configuration, and with the file `weights`."""
        if (pretrained and not weights) or not (self.configuration_file and self.kept.configuration):
            yield self.name
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, self.configuration_file).write_text(json.dumps(self.kept.configuration))
            if weights:
                Path(folder, Path(weights).name).symlink_to(weights)
            yield f"local-dir:{folder}"


def tensor_of(output: Any) -> Tensor:
    """Libraries also return theirs first in a tuple, or as an attribute."""
    for name in ("logits", "image_embeds", "pooler_output"):
        output = found if (found := getattr(output, name, None)) is not None else output
    return output[0] if isinstance(output, (tuple, list)) else output


@torch.no_grad()
def output_width(network: nn.Module, name: str, input_shape: Sequence[int]) -> int:
    try:
        output = tensor_of(network.eval()(torch.zeros(1, *input_shape)))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{name} cannot take inputs of shape {tuple(input_shape)} ({error}). Choose another model."
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2:
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"{name} must give one vector for each input, and gives {shape}. Pool its output.")
    return output.shape[1]
