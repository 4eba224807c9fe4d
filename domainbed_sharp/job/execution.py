"""How a run is carried out, as opposed to what it trains."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from domainbed_sharp.job.options import misfits, option, options_of, picked
from domainbed_sharp.values import Count, Switch

Engine = Literal["domainbed", "standalone"]
Loop = Literal["script", "native"]


@dataclass(frozen=True)
class Execution:
    """The `execution` of run.json. The loop, and the fields that are no options, are settled when a run starts."""

    engine: Engine = option("domainbed", "whose algorithms and datasets")
    fast: Switch = option(False, "use our loaders, which draw other batches than DomainBed's")
    loop: Loop | None = option(
        None,
        "script runs your train.py; native is ours, which resumes and brings --fast with it "
        "(default: native with --fast and an unedited train.py, else script)",
        changes_results=False,
    )
    precision: Literal["fp32", "bf16"] = option("fp32", "of the featurizer in training")
    compile: Switch = option(False, "compile the featurizer for training")
    eval_samples: Count | None = option(None, "before the last step, evaluate so many of each source's in-split")
    shared_start: Literal["random", "probe"] | None = option(
        None,
        "the runs of a dataset, target and trial share their data and first weights, as a soup needs; "
        "probe first trains the head on frozen features",
    )
    device: str | None = None
    in_memory: bool | None = None  # whether the whole dataset is tensors
    uncorrected: tuple[str, ...] = ()  # the corrections that it was trained without

    @classmethod
    def asked(cls, values: Mapping[str, Any]) -> "Execution":
        """What flags or a spec ask for. The native loop cannot use DomainBed's loaders, so it brings --fast with it."""
        asked = cls(**picked(cls, values))
        return replace(asked, fast=True) if (asked.engine, asked.loop) == ("domainbed", "native") else asked

    @property
    def own_loaders(self) -> bool:
        return self.fast or self.engine == "standalone"

    @property
    def fused_adam(self) -> bool:
        return self.fast and self.engine == "domainbed"

    @property
    def channels_last(self) -> bool:
        """This layout changes the rounding, so it is left off wherever DomainBed's own run could be repeated."""
        return self.precision == "bf16" or (self.seeded_by_step and not self.in_memory)

    @property
    def seeded_by_step(self) -> bool:
        """Whether a batch's augmentation is the same whichever worker makes it."""
        return self.own_loaders and "data_path" not in self.uncorrected

    def numerics(self) -> dict[str, Any]:
        """The options that change the numbers."""
        return {name: getattr(self, name) for name, each in options_of(Execution).items() if each.changes_results}

    def differences(self, other: "Execution") -> list[str]:
        """The flags with which this was trained, where `other` would give different numbers."""
        mine, theirs = self.numerics(), other.numerics()
        return [
            f"with{'out' * (not value)} --{name}" + f" {value}" * (bool(value) and value is not True)
            for name, value in mine.items()
            if value != theirs[name]
        ]

    def problems(self) -> list[str]:
        found = list(misfits(self))
        if (self.engine, self.loop) == ("standalone", "script"):
            found.append("--loop script runs DomainBed's train.py, which the standalone engine lacks. Leave one out.")
        return found
