"""One run to be made: its configuration, its folder, and how it is looked after."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from domainbed_sharp.job.arguments import ARGUMENTS, Arguments
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.options import changed, flag_words, option, picked
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.values import Switch

SAVE_MINUTES = 5.0

_Minutes = Annotated[float, Meta(ge=0, description="a number from 0 up")]
_Trackers = Annotated[
    tuple[Literal["tensorboard", "wandb"], ...], Meta(description='a list of "tensorboard" and "wandb"')
]


@dataclass(frozen=True)
class Job(RunConfig):
    save_minutes: _Minutes | None = option(
        None, "the native loop saves at the first checkpoint after this (default: 5)", changes_results=False
    )
    log: _Trackers = option((), "also send each record there", changes_results=False)
    trust_code: Switch = option(
        False,
        "resume another user's saved state, which can run code",
        changes_results=False,
        in_sweeps="flag",
    )
    pause_at: float | None = None  # it saves and returns at the first checkpoint from this share of its steps on

    @classmethod
    def asked(cls, values: Mapping[str, Any], fork_flags: tuple[str, ...] = ()) -> "Job":
        """The job that flags or a spec's keys ask for, with the hook's settings under "hook"."""
        return cls(
            **picked(cls, values),
            given=frozenset(picked(Arguments, values)),
            execution=Execution.asked(values),
            settings=HookSettings.from_dict(values.get("hook", {})),
            fork_flags=fork_flags,
        )

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output_dir)

    def script_flags(self, known: Collection[str]) -> list[str]:
        """The command line of DomainBed's train script. A flag that is not `known` to it is left at its default."""
        given = {name: value for name, value in self.given_args.items() if name != "val_envs"}
        given |= {"test_envs": self.held_out} if self.protocol.roles else {}
        return [*flag_words({name: given[name] for name in given if f"--{name}" in known}), *self.fork_flags]

    def flags(self) -> list[str]:
        """The command line of `dbsharp train`."""
        own = {name: value for name, value in changed(self).items() if name not in ARGUMENTS}
        ours = {"engine": self.execution.engine} | changed(self.execution) | changed(self.settings) | own
        return [*flag_words(ours), *flag_words(self.given_args), *self.fork_flags]


def is_past(step: int, share: float, n_steps: int) -> bool:
    """Whether that share of the steps is done by the end of this one.

    >>> is_past(999, 0.2, 5001), is_past(1000, 0.2, 5001), is_past(6, 0.07, 100)
    (False, True, True)
    """
    return step + 1 >= round(share * n_steps, 6)
