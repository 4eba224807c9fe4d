"""A model as it is given, so that the tables and every command can take it for a run."""

from collections.abc import Mapping
from typing import Any

from domainbed_sharp.algorithms.interface import Minibatches


class ZeroShot:
    """Trains nothing, and evaluates once: CLIP with a text head, or any other network with its own."""

    search_space = ()

    def update(self, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        return {}


def untrained_hparams(typed: Mapping[str, Any], of_training: set[str]) -> dict[str, Any]:
    """What is left of --hparams for a model that does not train, with its own choices spelt out."""
    kept = {name: value for name, value in typed.items() if name not in of_training}
    text = typed.get("head") in ("text", "fixed_text")
    text |= typed.get("head") != "own" and str(typed.get("backbone")).startswith("clip:")
    # It is cut where the sweep's other algorithms are, so that they share one cache of frozen blocks.
    cached = str(typed.get("tune")).startswith("last:") and typed.get("data_augmentation") is False
    of_clip = {"head": "text", "tune": typed["tune"] if cached else "head"}
    return kept | {"data_augmentation": False} | (of_clip if text else {"head": "own"})
