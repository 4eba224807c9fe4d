"""`--rerun`: which runs are set aside. The same command after an interruption continues, and sets none aside."""

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from domainbed_sharp import __version__
from domainbed_sharp.errors import UserError, counted
from domainbed_sharp.store.fingerprints import digest
from domainbed_sharp.store.job import Job
from domainbed_sharp.sweep.state import OVER, State, Sweep

if TYPE_CHECKING:
    from domainbed_sharp.host.catalogue import Catalogue


class Rerun(NamedTuple):
    jobs: list[Job]  # whose folders are set aside
    reasons: dict[str, str]  # for every job of those algorithms, a fingerprint of the code and weights it will run


def to_rerun(
    jobs: list[Job], states: list[State], algorithms: Collection[str], sweep: Sweep, catalogue: "Catalogue"
) -> Rerun:
    """Find and list the runs to set aside, which are only those that this launch trains again."""
    own = {job.folder.path.name: (job, s) for job, s in zip(jobs, states, strict=True) if job.algorithm in algorithms}
    if any(state.name == "running" or state.queued for _, state in own.values()):
        raise UserError("Some of the runs to --rerun are running or queued. Stop them first.")
    kinds = {(job.dataset, job.algorithm, job.hparams): job for job, _ in own.values()}
    inputs = {kind: catalogue.inputs(job, catalogue.hparams(job), with_script=True) for kind, job in kinds.items()}
    reasons = {
        name: digest([__version__, sorted(inputs[job.dataset, job.algorithm, job.hparams].items())])
        for name, (job, _) in own.items()
    }
    begun = {name for name, reason in sweep.launched().rerun.items() if reasons.get(name) == reason}
    if left := sum(own[name][1].name not in OVER for name in begun):
        print(f"An earlier --rerun of this code has {counted(left, 'run')} left, and continues.", file=sys.stderr)
        own = {name: each for name, each in own.items() if name not in begun}
    if found := [(job, state) for job, state in own.values() if job.folder.path.exists()]:
        print(f"--rerun moves {counted(len(found), 'run')} to {sweep.aside}:", file=sys.stderr)
    for job, state in found:
        print(f"  {state.name:7} {job.folder.path.name}  {job}", file=sys.stderr)
    return Rerun([job for job, _ in found], reasons)
