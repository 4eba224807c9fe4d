"""Which runs go into one ensemble or soup, and whether they are still those that it was made from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from os.path import basename, dirname
from pathlib import Path

from domainbed_sharp.results.grouping.comparability import agree, of_data
from domainbed_sharp.results.grouping.labels import NETWORK, LabelledRow
from domainbed_sharp.results.reading.run_data import RunData
from domainbed_sharp.results.reading.runs import read_folder
from domainbed_sharp.store.description import Member
from domainbed_sharp.store.fingerprints import digest, weights_fingerprint, what_changed
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.warnings import WarningRecord


def pools(rows: Iterable[LabelledRow]) -> Iterator[tuple[str, list[LabelledRow]]]:
    """Each with its label. A row is a pool of its own, unless it is a point of a compared grid with one draw each."""
    families: dict[tuple, list[LabelledRow]] = defaultdict(list)
    for each in rows:
        if (runs := [run for run in each.row.runs if not run.cut]) and not runs[0].description.combined:
            network = [each.row.facts.get((name, "default")) for name in NETWORK]
            families[each.row.dataset, each.family, repr(network)].append(
                replace(each, row=replace(each.row, runs=runs))
            )
    for family in families.values():
        if all(len({run.slot.hparams_seed for run in each.row.runs}) == 1 for each in family):
            yield family[0].family, family
        else:
            yield from ((each.label, [each]) for each in family)


def kept_weights(run: RunData) -> tuple[Path, int] | None:
    """The file and the step of a run's `iid` checkpoint; or of its last, where that is all that it kept."""
    folder, best = RunFolder(run.path), int(run.steps[run.validation.argmax()])
    kept = [(folder.path / f"model_step{best}.pkl", best), (folder.model, int(run.steps[-1]))]
    if run.description.job and run.description.selected_step is not None:  # in a plain run that file is a fork's own
        kept.insert(0, (folder.best_model, run.description.selected_step))
    return next(((path, step) for path, step in kept if path.exists()), None)


def place_of(run: RunData) -> tuple:
    """The same for an ensemble or a soup as for its members."""
    return run.slot.dataset, run.base, run.slot.trial_seed, run.slot.test_envs


def as_member(run: RunData) -> Member:
    path, step = kept_weights(run) or (None, 0)
    weights = weights_fingerprint(path) if path else None
    return Member(
        basename(run.path), _stamp(run, path.name if path else "", step), step, target=_target(run), weights=weights
    )


def _stamp(run: RunData, file: str, step: int) -> str:
    return digest([run.steps.tolist(), run.validation.tolist(), run.seed, file, step])[:12]


def _target(run: RunData) -> str:
    return digest([run.target_in.tolist(), run.target_out.tolist()])[:12]


def _is(member: Member, run: RunData, made: RunData) -> bool:
    """Compare by contents. A member whose weights were deleted afterwards, to save space, is still the same."""
    files = ("", "model.pkl", "model_best.pkl", "model_best_dbsharp.pkl", f"model_step{member.step}.pkl")
    file = next((file for file in files if _stamp(run, file, member.step) == member.stamp), None)
    if file is None or member.target not in (None, _target(run)):
        return False
    if not file and kept_weights(run):
        return False  # it was left out for want of weights
    if member.weights and (path := Path(run.path, file)).is_file() and weights_fingerprint(path) != member.weights:
        return False
    return agree(of_data(made.description), of_data(run.description))


def members_among(made: RunData, runs: list[RunData]) -> dict[str, RunData]:
    """Each member that is among `runs`, under the name that it had, whatever its folder is called now."""
    found, left = {}, list(runs)
    for member in made.description.combined.members if made.description.combined else ():
        left.sort(key=lambda run: basename(run.path) != member.run)
        if (index := next((i for i, run in enumerate(left) if _is(member, run, made)), None)) is not None:
            found[member.run] = left.pop(index)
    return found


def changed_members(made: RunData, runs: list[RunData]) -> str | None:
    """In words, how `runs` differ from those that an ensemble or a soup was made from."""
    assert made.description.combined
    same = members_among(made, runs)
    others = {basename(run.path): False for run in runs if not any(run is each for each in same.values())}
    then = {member.run: True for member in made.description.combined.members}
    return what_changed(then, others | dict.fromkeys(same, True))


def outdated_combinations(rows: list[LabelledRow]) -> Iterator[WarningRecord]:
    made = [(each, run) for each in rows for run in each.row.runs if run.description.combined]
    placed: dict[tuple, list[RunData]] = defaultdict(list)
    groups: dict[tuple, list[RunData]] = defaultdict(list)
    group_of = {}
    for index, (_, pool) in enumerate(pools(rows) if made else ()):
        for run in (run for each in pool for run in each.row.runs):
            placed[place_of(run)].append(run)
            group_of[run.path] = groups[index, dirname(run.path), place_of(run)]
            group_of[run.path].append(run)
    for each, run in made:
        assert run.description.combined
        cells, found = each.cells(run.slot.test_envs), members_among(run, placed[place_of(run)])
        # The folders beside it count, also where they were not given.
        lacking = (member.run for member in run.description.combined.members if member.run not in found)
        beside = [
            other for name in lacking for other in read_folder(RunFolder(Path(run.path).resolve().parent / name)).runs
        ]
        if change := changed_members(run, [*found.values(), *beside]):
            cause = f"{each.label} is out of date: of the runs that it was made from, {change}."
            mend = "Run `dbsharp combine` again. If that leaves the folder as it is, its runs are gone: delete it."
            yield WarningRecord("outdated", cause, mend, cells, (run.path,))
        elif any(changed_members(run, [*group_of[member.path], *beside]) for member in list(found.values())[:1]):
            cause = "The sweep has gained runs since these ensembles or soups were made, or --algorithms left some out."
            yield WarningRecord("members", cause, "Run `dbsharp combine` again.", cells)
