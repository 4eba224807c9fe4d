"""The names of numbers: addresses, and the metrics that are computed from a run's records."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from domainbed_sharp.store.migrate import UNDECLARED
from domainbed_sharp.store.quantities import BOUND, CLEAN, Quantity

LOGGED = "logged_"
SHARPNESS, OF_HEAD, MAIN_BOUND = "adaptive_trace", "relative_flatness", "robust_tight"
CALIBRATED = {SHARPNESS: "calibrated_trace", OF_HEAD: "calibrated_flatness"}
PLACES = {"train": "training data", "val": "sources", "target": "target"}
# With what each means in the main bound.
TERMS = {
    "source_loss": "the error on held-out source examples",
    "sample_loss": "",
    "shift": "the error added by more examples on which the model is in doubt",
    "robustness": "the error added at the same confidence",
    "concentration": "what a finite sample costs",
}
METRICS = {
    "accuracy": Quantity("Accuracy", "%", "higher", "target", role="main"),
    "regret": Quantity(
        "Regret",
        "%",
        split="neither",
        meaning="the best target accuracy of any checkpoint in the trial, minus the selected one's",
        role="main",
    ),
    "worst_accuracy": Quantity(
        "Worst accuracy", "%", "higher", "neither", meaning="each trial's lowest accuracy among its targets"
    ),
    "val_accuracy": Quantity(
        "Source accuracy", "%", "higher", "neither", meaning="the mean accuracy on the source out-splits"
    ),
    "ood_accuracy": Quantity(
        "Validation accuracy", "%", "higher", "neither", meaning="the mean accuracy on the validation domains"
    ),
    "gap": Quantity(
        "Gap", "%", split="neither", meaning="the accuracy on the source out-splits minus that on the target"
    ),
    "train_time": Quantity(
        "Training time", "s", split="neither", meaning="the time of all a run's steps, without its evaluations"
    ),
    "agreement": replace(BOUND, meaning="an estimate of the error from how the runs of a sweep agree"),
    "agreement_r2": Quantity(
        "R² of agreement", "", "higher", "neither", meaning="how well the line behind `agreement` fits", role="check"
    ),
}


class Address(NamedTuple):
    """NAME[.TERM][@WHERE]"""

    name: str
    term: str = ""
    where: str = ""

    @classmethod
    def of(cls, text: str) -> "Address":
        """
        >>> Address.of("robust_tight.shift"), Address.of("loss@St. Mary's")[::2], Address.of("logged_top@1.5").name
        (Address(name='robust_tight', term='shift', where=''), ('loss', "St. Mary's"), 'logged_top@1.5')
        """
        front, _, where = text.partition("@")
        if text.startswith(LOGGED) or text == f"{front}@":
            return cls(text)
        name, _, term = front.rpartition(".")
        return cls(name, term, where) if name and term in TERMS else cls(front, "", where)

    def __str__(self) -> str:
        return self.name + (f".{self.term}" if self.term else "") + (f"@{self.where}" if self.where else "")

    def quantity(self, whole: Quantity) -> Quantity:
        """`whole` is that of its name."""
        found, title = whole, whole.title or self.name
        if self.term:
            own = self.term.replace("_", " ").capitalize()
            if self.name == MAIN_BOUND:
                found = replace(found, title=own, meaning=TERMS[self.term])
            else:
                found = replace(found, title=f"{own} of {title}", meaning="")
        elif self.where:
            found = replace(found, title=f"{title} on {PLACES.get(self.where, self.where)}")
            found = replace(found, split="neither", held_out=self.where == "val")
            if self.where in PLACES:
                found = replace(found, split="target" if self.where == "target" else "source")
        return found


def on_environment(name: str, env: int) -> str:
    """The frame's column for an environment. It cannot go by the domain's name, since each dataset has its own."""
    return f"{name}@#{env}"


@cache
def default_quantity(name: str) -> Quantity:
    """What a name is taken for where no run declares it.

    >>> [default_quantity(name).better for name in ("accuracy", "margin_clean", "mine", "logged_penalty")]
    ['higher', 'higher', 'lower', 'neither']
    """
    if name.startswith(LOGGED):
        meaning = "the mean that was logged since the checkpoint before"
        return Quantity(name.removeprefix(LOGGED), "", "neither", "neither", meaning=meaning)
    known = METRICS.get(name) or UNDECLARED.get(name)
    return known or replace(UNDECLARED.get(name.removesuffix(CLEAN)) or Quantity(), title="")
