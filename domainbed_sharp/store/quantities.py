"""What a number is. Each measure and bound declares that where it registers, and run.json keeps it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.store.schema import Version
from domainbed_sharp.values import Index

Direction = Literal["lower", "higher", "neither"]
Side = Literal["source", "target", "neither"]
Role = Literal["main", "further", "check"]
_CHOICES = {"better": get_args(Direction), "split": get_args(Side), "role": get_args(Role)}
NEAR_CHANCE = 0.1  # of the way from chance to a perfect score
CLEAN = "_clean"  # after the name of what was measured without augmentation


@dataclass(frozen=True)
class Quantity:
    """What a number is; see docs/reference/extending.md.

    Comparable values have the same split, version and settings.
    """

    title: str = ""
    unit: str = ""  # "%" is a share, which is stored as a fraction
    better: Direction = "lower"
    split: Side = "source"
    version: Version = 1
    settings: dict[str, Any] = field(default_factory=dict)
    meaning: str = ""  # completes the sentence "NAME is ..."
    role: Role = "further"  # tables show a "main" one unasked, and `correlate` ranks no "check"
    min_samples: Index = 0
    held_out: bool = False  # whether the sources' value is that of their out-splits
    of_head: bool = False  # whether it is a flatness of the last layer, which says nothing where that did not train

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UserError(unknown(f"value of a Quantity's `{name}`,", str(getattr(self, name)), allowed))
        if type(self.version) is not int or self.version < 1:
            raise UserError(f"A Quantity's version is a whole number from 1 up, not {self.version!r}.")

    @property
    def where(self) -> str | None:
        """What its plain name stands for in a table."""
        return {"source": "val" if self.held_out else "train", "target": "target"}.get(self.split)

    @property
    def percent(self) -> bool:
        return self.unit == "%"

    @property
    def sign(self) -> int:
        """The factor by which a better value becomes a higher one."""
        return {"lower": -1, "higher": 1, "neither": 0}[self.better]

    def with_unit(self, text: str) -> str:
        return f"{text} ({self.unit})" if self.unit else text

    def under(self, settings: dict[str, Any]) -> "Quantity":
        """A copy with further settings, in the form in which a file gives them back."""
        return replace(self, settings=json.loads(json.dumps(self.settings | settings)))


BOUND = Quantity(unit="%", split="target")

_SCORE = Quantity(unit="%", better="higher", split="target", role="check")
CLASS_SCORES = {
    "balanced_accuracy": replace(_SCORE, title="Balanced accuracy", meaning="the mean of the classes' accuracies"),
    "macro_f1": replace(_SCORE, title="Macro-F1", meaning="the mean F1 of the classes that are in the true labels"),
    "worst_class_accuracy": replace(_SCORE, title="Worst class", meaning="the lowest accuracy of any class"),
    "worst_group_accuracy": replace(_SCORE, title="Worst group", meaning="the lowest accuracy of any group"),
}


def of_bound(declared: Quantity, status: str, delta: Any, settings: dict[str, Any]) -> Quantity:
    """A bound's quantity, with what a row of bounds.jsonl says of how it was computed. An estimate has no δ."""
    own = {name: value for name, value in settings.items() if name != "version"}
    version = version if type(version := settings.get("version")) is int and version > 1 else 1
    return replace(declared, version=version, settings=own if status == "estimate" else {"delta": delta} | own)
