"""`dbsharp measure`: adding our files to runs that are already trained."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tqdm import tqdm

from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.errors import UserError, counted, refuse, warn
from domainbed_sharp.host import get_catalogue
from domainbed_sharp.host.checks import settings_problems
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.results.reading.runs import warnings_of
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.folder import RunFolder, find_runs
from domainbed_sharp.store.warnings import show, summed
from domainbed_sharp.sweep import pool
from domainbed_sharp.trained.further_sets import FurtherSet, score
from domainbed_sharp.trained.measuring import remeasure
from domainbed_sharp.trained.stored import Stored

DEFAULT_JOBS = 8  # at most: each holds a dataset and a model in memory


@dataclass(frozen=True)
class Request:
    """`changes` are to the hook's settings."""

    data_dir: str | None
    changes: Row
    clean: bool
    overwrite: bool
    test_sets: list[FurtherSet]
    trusted: bool

    def replaced(self, stored: Stored) -> set[str]:
        return stored.named(self.changes) if self.overwrite and (self.changes or not self.test_sets) else set()

    def sets_for(self, description: Description, sweep: list[Description]) -> list[FurtherSet]:
        """The test sets, without those whose classes only another dataset of the sweep has."""
        return [
            each
            for each in self.test_sets
            if not (each.lacking(description) and any(one.classes and not each.lacking(one) for one in sweep))
        ]

    def problems(self, stored: Stored, sets: list[FurtherSet]) -> Iterator[str]:
        for name, used in () if self.overwrite else stored.conflicts(self.changes).items():
            yield f"Runs already hold {name} with {used}. Add --overwrite to replace those values."
        for each in sets:
            yield from each.problems(stored.description, self.overwrite)

    def work(self, run: RunFolder, stored: Stored, sets: list[FurtherSet]) -> Callable[[], None] | None:
        """The work that is left, or None where the run holds all that is asked for."""
        settings, replaced = stored.settings(self.changes), self.replaced(stored)
        parts = [partial(remeasure, run, settings, self.data_dir, self.clean, replaced, self.trusted)]
        parts = parts if replaced or stored.lacks(settings) else []
        afresh = self.overwrite or stored.is_of_other_weights
        if sets := [each for each in sets if afresh or not each.is_in(run, stored.description, settings)]:
            parts.append(partial(score, run, sets, self.data_dir, self.overwrite, self.trusted))
        return partial(_holding, run, parts) if parts else None


def measure_all(directory: str, request: Request, n_jobs: int | None) -> int:
    """Measure each finished run that lacks what is asked for. The exit status."""
    problems = settings_problems(HookSettings.from_dict(request.changes))
    if request.clean and request.test_sets:
        problems.append("A test set is never augmented. Give --test_set without --clean.")
    if len({each.name for each in request.test_sets}) < len(request.test_sets):
        problems.append("Two test sets have the same name. Give each its own.")
    refuse(problems, "Cannot measure")
    runs = [run for run in find_runs(directory) if run.results.exists() or run.model.exists()]
    if not runs:
        raise UserError(f"There are no runs in {directory}. Give the --output_dir of a sweep or of a run.")
    todo, outdated, finished = dict[RunFolder, Callable[[], None]](), set[str](), dict[RunFolder, Stored]()
    failed: list[RunFolder] = []
    for run in runs:
        with _reporting(run, failed):
            if run.done.exists():
                finished[run] = Stored(run, request.clean)
            else:
                warn(f"{run.path} is not finished, and is left alone.")
    kinds = list({each.description.classes: each.description for each in finished.values()}.values())
    skipped, unscored = 0, Counter[str]()
    for run, stored in finished.items():
        with _reporting(run, failed):
            sets = request.sets_for(stored.description, kinds)
            unscored.update(each.name for each in request.test_sets if each not in sets)
            problems += request.problems(stored, sets)
            outdated |= set(stored.outdated(stored.settings(request.changes))) - request.replaced(stored)
            if work := request.work(run, stored, sets):
                todo[run] = work
            else:
                skipped += 1
    refuse(problems, "Cannot measure")
    if outdated:
        flags = [["--bounds", *sorted(outdated & BOUNDS.keys())], ["--measures", *sorted(outdated - BOUNDS.keys())]]
        advice = " ".join(word for words in flags if words[1:] for word in words)
        warn(f"Some stored values come from an earlier method, and are kept. --overwrite {advice} replaces them.")
    checkouts = [get_catalogue(engine).checkout for engine in {run.read_description().engine for run in todo}]
    root = next((checkout.root for checkout in checkouts if checkout), None)
    gpus = pool.visible_gpus()
    slots = pool.slots(n_jobs or (1 if gpus else min(DEFAULT_JOBS, n_cores())), gpus)
    tasks = list(todo.values())
    measured, failures = 0, len(failed)
    for index, _, problem in pool.run_all(tasks, slots, "measuring", root, reuse=True) if tasks else ():
        measured += not problem
        if problem:
            failures += 1
            tqdm.write(f"failed: {list(todo)[index].path}\n  {problem}", file=sys.stderr)
    show(summed(warning for run in todo for warning in warnings_of(run)))
    for name, count in unscored.items():
        print(f"{name} is left out for {counted(count, 'run')} of a dataset that lacks its classes.")
    print(f"{counted(measured, 'run')} measured, {skipped} already done, {failures} failed.")
    return int(failures > 0)


@contextmanager
def _reporting(run: RunFolder, failed: list[RunFolder]) -> Iterator[None]:
    """A run that cannot be read is named, and the others go on."""
    try:
        yield
    except UserError as error:
        failed.append(run)
        print(f"failed: {run.path}\n  {error}", file=sys.stderr)


def _holding(run: RunFolder, parts: Sequence[Callable[[], None]]) -> None:
    with run.claim():
        for part in parts:
            part()
