"""Bringing a sweep's ensembles and soups up to date with its runs."""

import shutil
import sys
from collections import Counter, defaultdict
from pathlib import Path

from tqdm import tqdm

from domainbed_sharp.algorithms.batch_norm import FEWEST_BATCHES
from domainbed_sharp.errors import RunFailed, UserError, refuse
from domainbed_sharp.host import get_catalogue
from domainbed_sharp.progress import progress
from domainbed_sharp.results.analysis.frame import read_results
from domainbed_sharp.results.grouping.combinations import changed_members, kept_weights, members_among, place_of
from domainbed_sharp.results.grouping.comparability import text
from domainbed_sharp.results.grouping.labels import LabelledRow
from domainbed_sharp.results.reading.run_data import RunData
from domainbed_sharp.results.reading.runs import read_folder
from domainbed_sharp.store import locks
from domainbed_sharp.store.fingerprints import digest, what_was_edited
from domainbed_sharp.store.folder import RunFolder, find_runs
from domainbed_sharp.store.warnings import listed, show
from domainbed_sharp.trained.combining.derived import Options, derive, member_files
from domainbed_sharp.trained.combining.groups import Group, groups_of, problems

ABSENT = ("failed", "unfinished", "missing")  # kinds of warning, which are given before the work
MOST_BATCHES = 500  # for a soup's BatchNorm


def combine(root: Path, methods: list[str], algorithms: list[str] | None, options: Options) -> int:
    """Returns the exit status. What the records show to be wrong is refused before anything is written."""
    results = read_results(root)
    every = list(groups_of(results.rows, algorithms))
    groups = [group for group in every if len(group.runs) > 1]
    if not groups:
        raise UserError(
            f"No two finished runs in {root} share an algorithm, a target and a trial. Combining takes several draws "
            "of hyper-parameters: launch the sweep with --n_hparams 2 or more."
        )
    if not any(kept_weights(run) for group in groups for run in group.runs):
        raise UserError(f"The runs in {root} kept no weights. Launch the sweep without --skip_model_save.")
    refuse((problem for method in methods for problem in problems(groups, method)), "Cannot combine")
    show(each for each in results.warnings if each.kind in ABSENT)
    if alone := [str(group) for group in every if len(group.runs) == 1]:
        print(f"These have one run each, and are left out: {listed(alone, '; ')}.", file=sys.stderr)

    outcomes: Counter[str] = Counter()
    for method in methods:
        with locks.holding(root / ".dbsharp" / f"{method}.lock"):
            earlier = _earlier(root, method, results.rows)
            for group in progress(groups, desc=method, unit="group"):
                try:
                    outcomes[_update(root, group, method, earlier, options)] += 1
                except RunFailed as error:
                    outcomes["failed"] += 1
                    tqdm.write(f"failed: the {method} of {group}\n  {error}", file=sys.stderr)
    show(each for each in read_results(root).warnings_under(["iid"]) if each.kind not in ABSENT)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("made", "made again", "up to date", "failed")) + ".")
    return int(outcomes["failed"] > 0)


def _earlier(root: Path, method: str, rows: list[LabelledRow]) -> dict[str, RunData]:
    """What this method made before, by the folder of each run whose group it belongs to."""
    groups: dict[tuple, list[Group]] = defaultdict(list)
    for group in groups_of(rows, None):
        groups[place_of(group.runs[0])].append(group)
    found: dict[str, RunData] = {}
    orphans: dict[str, RunData] = {}
    for folder in find_runs(root):
        for made in read_folder(folder).runs if folder.path.name.startswith(f"{method}_") else ():
            names = {member.run for member in made.description.combined.members} if made.description.combined else None
            peers = [run for group in groups[place_of(made)] for run in group.runs] if names else []
            members = [*members_among(made, peers).values(), *(r for r in peers if Path(r.path).name in (names or ()))]
            found |= {run.path: made for run in members}
            # Once all its runs are gone, it belongs to those that have taken their place in the table.
            heirs = [group for group in groups[place_of(made)] if names and text(group.typed) == text(made.typed)]
            orphans |= {run.path: made for run in heirs[0].runs} if len(heirs) == 1 and not members else {}
    return orphans | found


def _usual_batches(group: Group) -> int:
    return min(max(FEWEST_BATCHES, group.last_step // 10), MOST_BATCHES)


def _what_changed(made: RunData, group: Group, bn_batches: int | None) -> str | None:
    assert made.description.combined
    if not made.finished:
        return "it was not finished"
    if set(made.description.execution.uncorrected) - set(group.runs[0].description.execution.uncorrected):
        return "an earlier release made it in a way that has been corrected"
    enough = [bn_batches] if bn_batches else [_usual_batches(group), MOST_BATCHES]
    if made.description.combined.bn_batches not in (None, *enough):
        return "--bn_batches has changed"
    code = get_catalogue(made.description.engine).code_fingerprints(group.runs[0].config)
    return changed_members(made, group.runs) or what_was_edited(made.description.inputs, code)


def _update(root: Path, group: Group, method: str, earlier: dict[str, RunData], options: Options) -> str:
    made = [earlier[run.path] for run in group.runs if run.path in earlier]
    old = max(made, key=lambda each: len(members_among(each, group.runs)), default=None)
    if old and not (change := _what_changed(old, group, options.bn_batches)):
        return "up to date"
    if old:
        tqdm.write(f"The {method} of {group} is made again: {change}.", file=sys.stderr)
    name = f"{method}_{digest(Path(run.path).name for run in group.runs)[:16]}"
    folder, aside = RunFolder(old.path if old else root / name), root / ".dbsharp" / method
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir()
    try:
        derive(group, method, RunFolder(aside), options, options.bn_batches or _usual_batches(group))
        with folder.claim():
            _replace(folder, aside, old)
    finally:
        shutil.rmtree(aside)
    return "made again" if old else "made"


def _replace(folder: RunFolder, new: Path, old: RunData | None) -> None:
    """File by file, so that whatever a user put into the folder stays."""
    made = old.description.combined if old else None
    links = member_files(sum(member.used for member in made.members)) if made and made.method == "ensemble" else []
    taken = [path.name for path in new.iterdir() if (folder.path / path.name).exists() and path.name not in links]
    foreign = taken if not folder.read_description().combined else [name for name in taken if name.startswith("member")]
    if foreign:
        raise RunFailed(f"{folder.path} holds {listed(foreign)}, which `combine` did not write. Move that away.")
    for path in [folder.done, *(folder.path / name for name in links)]:
        path.unlink(missing_ok=True)
    if made:
        folder.clear_measures()
    for path in sorted(new.iterdir(), key=lambda path: path.name != folder.description.name):
        path.replace(folder.path / path.name)
    folder.mark_done()
