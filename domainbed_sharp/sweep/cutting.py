"""`--keep`: every draw pauses after a share of its steps, and only the best of each search go on.

The choice reads only the runs' records at that step. So it is the same whoever makes it, and whenever.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.job.search import without_point
from domainbed_sharp.results.reading.runs import read_folder
from domainbed_sharp.store.description import Cut
from domainbed_sharp.store.folder import Left
from domainbed_sharp.store.job import Job, is_past
from domainbed_sharp.store.locks import Busy


@dataclass(frozen=True)
class Search:
    """The draws of one algorithm, dataset, target and trial."""

    jobs: list[Job]
    keep: int
    share: float

    @property
    def name(self) -> str:
        return self.jobs[0].folder.path.name

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to do: as many runs are done as it keeps, and the others were cut at this share."""
        left = [job.folder.read_description() for job in self.jobs if job.folder.left() is not Left.NOTHING]
        same = (each.cut and each.cut.keep == self.keep and each.paused_at == self.share for each in left)
        return all(same) and len(self.jobs) - len(left) >= min(self.keep, len(self.jobs))

    def before_the_cut(self) -> list[Job]:
        """The jobs that have yet to get there, each set to pause there."""
        if len(self.jobs) <= self.keep:
            return []
        return [replace(job, pause_at=self.share) for job in self.jobs if self._score(job) is None]

    def _score(self, job: Job) -> tuple[float, int] | None:
        """The run's score, with the step that it is of. A run that diverged has the lowest."""
        folder = job.folder
        if not (runs := read_folder(folder).runs if folder.results.exists() else []):
            return (-math.inf, 0) if folder.done.exists() else None
        run, progress = runs[0], runs[0].description.progress
        n_steps = progress.steps if progress else int(run.steps[-1]) + 1
        index = next((i for i, step in enumerate(run.steps) if is_past(step, self.share, n_steps)), None)
        if index is None:
            return (-math.inf, 0) if run.finished else None
        saved = progress and folder.state.exists() and progress.saved > run.steps[index]
        if not (saved or run.description.cut or folder.is_trained()):
            return None
        ood = run.measured.column(f"ood_{run.description.protocol.score or 'accuracy'}")
        score = run.validation[index] if ood is None else ood[index, 0]
        return -math.inf if run.diverged[index] or math.isnan(score) else float(score), int(run.steps[index])

    def decide(self) -> list[Job]:
        """Mark the runs that are cut, and return those that go on, the best first.

        A run that has failed is passed over. While any other has yet to reach the cut, none goes on.
        """
        if len(self.jobs) <= self.keep:
            return self.jobs
        scores = [self._score(job) for job in self.jobs]
        pairs = list(zip(self.jobs, scores, strict=True))
        if any(
            score is None and (job.folder.is_live() or not job.folder.read_description().error) for job, score in pairs
        ):
            return []
        # As in DomainBed, a tie goes to the highest hparams_seed.
        ranked = sorted(
            ((score, job) for job, score in pairs if score),
            key=lambda each: (-each[0][0], -each[1].hparams_seed),
        )
        for (_, step), job in ranked[self.keep :]:
            if not job.folder.is_trained() and job.folder.read_description().cut != (cut := Cut(step, self.keep)):
                with suppress(Busy), job.folder.claim():
                    job.folder.describe(cut=cut, error=None)
        return [job for _, job in ranked[: self.keep]]


def searches_of(jobs: list[Job], keep: int, share: float) -> list[Search]:
    groups = defaultdict(list)
    for job in jobs:
        typed = repr(sorted(without_point(job.typed).items()))
        groups[job.dataset, job.algorithm, job.test_envs, job.trial_seed, typed].append(job)
    return [Search(own, keep, share) for own in groups.values()]


def cutting_problems(jobs: list[Job], catalogue: Catalogue, launcher: str, share: float) -> Iterator[str]:
    if launcher not in ("local", "multi_gpu", "slurm", "dummy"):
        yield f"--keep needs one of our launchers, which wait for each search's draws, and not {launcher}."
    if any(catalogue.loop(job) != "native" for job in jobs):
        yield "--keep pauses each run, and only the native loop can resume one. Add --loop native."
    if any(len(job.test_envs) == 2 and not catalogue.protocol(job).pooled for job in jobs):
        yield "--keep keeps other draws on each target, so it cannot serve `loo`. Add --single_test_envs."
    for name, job in {job.dataset: job for job in jobs if job.hparams_seed == 1}.items():
        n_steps, every = job.schedule(catalogue.dataset_class(name))
        if not any(is_past(step, share, n_steps) for step in range(0, n_steps - 1, every)[-1:]):
            yield (
                f"--keep would cut nothing on {name}: its runs have no checkpoint between {share:.0%} of their "
                f"{n_steps} steps and the last. Lower --checkpoint_freq."
            )
