"""What a launch says before it spends anything: its jobs, and how they differ from the runs that are there."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_sharp.errors import UserError, counted
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.host.checks import data_problems
from domainbed_sharp.host.idle import idle_warnings
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.options import changed, flag_words
from domainbed_sharp.job.search import without_point
from domainbed_sharp.results.grouping.comparability import changes, unequal_draws
from domainbed_sharp.results.reading.run_warnings import uncorrected_warnings
from domainbed_sharp.store.folder import Left
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.warnings import Place, WarningRecord, listed, summed
from domainbed_sharp.sweep.existing_runs import Existing, resolved_identity
from domainbed_sharp.sweep.outdated import changed_defaults, older_inputs, other_tensors
from domainbed_sharp.train.runner import is_of_another_release
from domainbed_sharp.trained.measuring import wanted_settings

_ANYWHERE = dict.fromkeys(["test_envs", "hparams_seed", "trial_seed", "seed"])


def _by_algorithm(jobs: list[Job]) -> dict[Place, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[Place(job.dataset, job.algorithm)].append(job)
    return groups


def _draws(jobs: list[Job]) -> int:
    return len({job.hparams_seed for job in jobs})


def job_lines(jobs: list[Job]) -> Iterator[str]:
    for place, own in _by_algorithm(jobs).items():
        points, draws = len({repr(without_point(job.typed)) for job in own}), _draws(own)
        grid = f" at each of {points} points of its grid" * (points > 1)
        counts = f"{counted(len(own), 'job')}, {counted(draws, 'draw')}"
        yield f"  {place.dataset} {place.algorithm}: {counts}{grid}"


def data_warnings(jobs: list[Job], catalogue: Catalogue) -> list[WarningRecord]:
    """The problems as warnings, for a launcher that runs nothing. Data that is not on this machine is not looked at."""
    here = {job.dataset: job for job in jobs if os.path.exists(job.data_dir or "")}
    return [
        WarningRecord("data", each) for job in here.values() for each in data_problems(catalogue, job, job.output_dir)
    ]


def launch_warnings(
    jobs: list[Job], todo: list[Job], existing: list[Existing], catalogue: Catalogue, root: Path
) -> list[WarningRecord]:
    trained = {
        place: own for place, own in _by_algorithm(jobs).items() if not catalogue.recipe(place.algorithm).is_untrained
    }
    found = [*_unequal_draws(trained), *idle_warnings(catalogue, jobs, "Cannot run this sweep")]
    earlier = defaultdict(list)
    for run in existing:
        earlier[Place(run.config.dataset, run.config.algorithm)].append(run)
    for place in _by_algorithm(jobs):
        found += (replace(each, cells=(place,)) for each in changed_defaults(earlier[place], catalogue))
        found += (replace(each, cells=(place,)) for each in older_inputs(earlier[place], catalogue))
    for place, own in _by_algorithm(todo).items():
        found += (replace(each, cells=(place,)) for each in _other_runs(own, earlier[place], catalogue))
    return summed(
        [
            *found,
            *_uncorrected(jobs, existing),
            *_unmeasured(jobs, root),
            *_unreadable_states(todo, existing),
            *other_tensors(jobs, existing, catalogue),
        ]
    )


def _unequal_draws(groups: dict[Place, list[Job]]) -> Iterator[WarningRecord]:
    for dataset in dict.fromkeys(place.dataset for place in groups):
        draws = {place.algorithm: _draws(jobs) for place, jobs in groups.items() if place.dataset == dataset}
        yield from unequal_draws(dataset, draws)


def _uncorrected(jobs: list[Job], existing: list[Existing]) -> Iterator[WarningRecord]:
    kept = {job.folder.path for job in jobs if job.folder.is_trained()}
    for run in (run for run in existing if run.folder.path in kept):
        yield from (replace(each, runs=(str(run.folder.path),)) for each in uncorrected_warnings(run.description))


def _unreadable_states(todo: list[Job], existing: list[Existing]) -> Iterator[WarningRecord]:
    pending = {job.folder.path for job in todo}
    for run in existing:
        if run.folder.path in pending and run.folder.state.exists() and is_of_another_release(run.description):
            cause = "Another release saved some unfinished runs. Their states are set aside, and they start again."
            yield WarningRecord("not_resumable", cause, runs=(str(run.folder.path),))


def _other_runs(todo: list[Job], earlier: list[Existing], catalogue: Catalogue) -> Iterator[WarningRecord]:
    def kinds(configs: Iterable[RunConfig]) -> dict[str, dict[str, Any]]:
        anywhere = (each.with_(**_ANYWHERE, hparams=json.dumps(without_point(each.typed))) for each in configs)
        distinct = {each.identity: each for each in anywhere}.values()
        return {resolved_identity(each, catalogue): each.trained for each in distinct}

    before, new = kinds(run.config for run in earlier), kinds(todo)
    for key in sorted(new.keys() - before.keys()) if before else ():
        nearest = min((changes(old, new[key]) for old in before.values()), key=len)
        cause = f"New jobs differ from the runs in this folder: {listed(nearest)}."
        yield WarningRecord("settings", cause, "They get rows of their own.")


def _unmeasured(jobs: list[Job], root: Path) -> Iterator[WarningRecord]:
    asked = changed(jobs[0].settings)
    lacking = [j.folder for j in jobs if asked and j.folder.done.exists() and _lacks(j, asked)]
    if lacking:
        command = shlex.join(["dbsharp", "measure", f"--input_dir={root}", *flag_words(asked)])
        cause = "Finished runs lack what the hook's settings now ask for, and a launch does not measure them again."
        yield WarningRecord("not_measured", cause, f"Run: {command}", runs=tuple(str(run.path) for run in lacking))


def _lacks(job: Job, asked: dict[str, Any]) -> bool:
    try:
        description = job.folder.read_description()
    except UserError:
        return False
    # One whose measuring failed is measured again by this launch.
    return job.folder.left(description) is Left.NOTHING and bool(wanted_settings(job.folder, asked, clean=False))
