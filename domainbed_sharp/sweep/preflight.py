"""What a launch says before it spends anything: its jobs, and how they differ from the runs that are there."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_sharp.catalogues.catalogue import Catalogue
from domainbed_sharp.data.fingerprints import class_names, data_change, data_print, environment_names
from domainbed_sharp.errors import UserError
from domainbed_sharp.records.job import Job, changes, flag_words, trained_args
from domainbed_sharp.records.warnings import Place, WarningRecord, listed, summed
from domainbed_sharp.sweep.existing_runs import Existing, resolved_identity
from domainbed_sharp.trained.measuring import wanted_settings

_POSITION = ("test_envs", "hparams_seed", "trial_seed", "seed")


def _by_algorithm(jobs: list[Job]) -> dict[Place, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[Place(job.given["dataset"], job.given["algorithm"])].append(job)
    return groups


def _draws(jobs: list[Job]) -> int:
    return len({job.given["hparams_seed"] for job in jobs})


def job_lines(jobs: list[Job]) -> Iterator[str]:
    for place, own in _by_algorithm(jobs).items():
        points, draws = len({job.given.get("hparams") for job in own}), _draws(own)
        grid = f" at each of {points} points of its grid" * (points > 1)
        counts = f"{len(own)} job{'s' * (len(own) > 1)}, {draws} draw{'s' * (draws > 1)}"
        yield f"  {place.dataset} {place.algorithm}: {counts}{grid}"


def launch_warnings(
    jobs: list[Job], todo: list[Job], existing: list[Existing], catalogue: Catalogue, root: Path
) -> list[WarningRecord]:
    found = list(_unequal_draws(_by_algorithm(jobs)))
    earlier = defaultdict(list)
    for run in existing:
        earlier[Place(run.args.get("dataset", ""), run.args.get("algorithm", ""))].append(run)
    for place in _by_algorithm(jobs):
        found += (replace(each, cells=(place,)) for each in _changed_defaults(earlier[place], catalogue))
    for place, own in _by_algorithm(todo).items():
        found += (replace(each, cells=(place,)) for each in _other_runs(own, earlier[place], catalogue))
    return summed([*found, *_unmeasured(jobs, root)])


def _unequal_draws(groups: dict[Place, list[Job]]) -> Iterator[WarningRecord]:
    for dataset in dict.fromkeys(place.dataset for place in groups):
        draws = {place.algorithm: _draws(jobs) for place, jobs in groups.items() if place.dataset == dataset}
        most, least = max(draws, key=draws.__getitem__), min(draws, key=draws.__getitem__)
        if draws[most] > draws[least]:
            cause = (
                f"On {dataset}, {most} gets {draws[most]} draws of hyper-parameters and {least} gets {draws[least]}, "
                "which can bias their comparison."
            )
            yield WarningRecord("unequal_draws", cause, "Set n_hparams for all; with a grid it is 1 by default.")


def _changed_defaults(earlier: list[Existing], catalogue: Catalogue) -> Iterator[WarningRecord]:
    """Each recorded draw is made again from today's registry."""
    one_each = {
        (run.args.get("hparams"), run.args.get("hparams_seed"), run.args.get("trial_seed")): run for run in earlier
    }
    changed: dict[str, str] = {}
    for run in sorted(one_each.values(), key=lambda run: run.args.get("hparams_seed", 0)):
        then, now = (run.folder.first_record() or {}).get("hparams") or {}, catalogue.hparams(run.complete_args)
        for change in changes(
            {name: then[name] for name in then if name in now}, {n: now[n] for n in now if n in then}
        ):
            changed.setdefault(change.split()[0], change)
    if changed:
        cause = (
            f"The hyper-parameters have changed since the runs in this folder were trained: {listed(changed.values())}."
        )
        mend = "Those runs are not trained again, and new ones get rows of their own. Or put the values back."
        yield WarningRecord("hparams", cause, mend)


def _other_runs(todo: list[Job], earlier: list[Existing], catalogue: Catalogue) -> Iterator[WarningRecord]:
    ours = [run.description for run in earlier if run.description.job]
    now = catalogue.provenance()
    # Release 0.1.0 recorded only the commit.
    same_commit = [d.domainbed_commit == now["domainbed_commit"] for d in ours if not d.code]
    if any(d.code not in (None, now["code"]) for d in ours) or not all(same_commit):
        cause = (
            "The code has been edited since the runs in this folder were trained, and new runs will join their rows."
        )
        yield WarningRecord("code", cause, "If the edit changes what they compute, use another --output_dir.")

    def settings(args: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in trained_args(args).items() if name not in _POSITION}

    def kinds(every: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        distinct = {repr(settings(args)): args for args in every}.values()
        return {resolved_identity(args | dict.fromkeys(_POSITION), catalogue): settings(args) for args in distinct}

    before, new = kinds([run.complete_args for run in earlier]), kinds([job.args for job in todo])
    for key in sorted(new.keys() - before.keys()) if before else ():
        nearest = min((changes(old, new[key]) for old in before.values()), key=len)
        cause = f"New jobs differ from the runs in this folder: {listed(nearest)}."
        yield WarningRecord("settings", cause, "They get rows of their own.")


def _unmeasured(jobs: list[Job], root: Path) -> Iterator[WarningRecord]:
    asked = jobs[0].settings.changes()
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
    return not job.folder.lacks_measures(description) and bool(wanted_settings(job.folder, asked, clean=False))


def check_same_data(jobs: list[Job], existing: list[Existing], catalogue: Catalogue, root: Path) -> None:
    """Finished runs would be taken for done on data that they never saw."""
    for job in {job.given["dataset"]: job for job in jobs}.values():
        args = job.args
        earlier = [run.description for run in existing if run.args.get("dataset") == args["dataset"]]
        names = catalogue.environment_names(args["dataset"], args["data_dir"])
        found = [
            f"its environments were {list(d.environments)} and are now {names}"
            if list(d.environments) != names
            else None
            for d in earlier
            if d.environments and args["dataset"] == "Folders"
        ]
        if not any(found) and (printed := [d for d in earlier if d.data and d.data.files]):
            dataset = catalogue.open_dataset(args, catalogue.hparams(args), job.execution)
            now = data_print(dataset), class_names(dataset), environment_names(dataset)
            found = [data_change(description, *now) for description in printed]
        if found and all(found):
            raise UserError(
                f"{args['dataset']} in {args['data_dir']} has changed since the runs in {root} were trained: "
                f"{found[0]!s:.400}. Restore the data, or use another --output_dir."
            )
