"""Bringing a sweep's ensembles and soups up to date with its runs."""

import shutil
import sys
from collections import Counter
from itertools import product
from pathlib import Path

from tqdm import tqdm

from domainbed_sharp.catalogues.catalogue import default_device
from domainbed_sharp.errors import RunFailed, UserError, refuse
from domainbed_sharp.progress import progress
from domainbed_sharp.records import locks
from domainbed_sharp.records.fingerprints import digest
from domainbed_sharp.records.folder import RunFolder, find_runs
from domainbed_sharp.records.warnings import listed, show
from domainbed_sharp.results.analysis.frame import read_results
from domainbed_sharp.trained.combining.derived import derive
from domainbed_sharp.trained.combining.groups import Group, groups_of, kept_weights, problems
from domainbed_sharp.trained.combining.members import member_of


def combine(root: Path, methods: list[str], algorithms: list[str] | None, data_dir: str | None, bn_batches: int) -> int:
    """The exit status. What the records show to be wrong is refused before anything is written."""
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
    show(each for each in results.warnings if each.kind in ("failed", "unfinished", "missing"))
    if alone := [str(group) for group in every if len(group.runs) == 1]:
        print(f"These have one run each, and are left out: {listed(alone, '; ')}.", file=sys.stderr)

    outcomes: Counter[str] = Counter()
    for method in methods:
        with locks.holding(root / ".dbsharp" / f"{method}.lock"):
            earlier = _earlier(root, method)
            for group in progress(groups, desc=method, unit="group"):
                try:
                    outcomes[_update(root, group, method, earlier, data_dir, bn_batches)] += 1
                except RunFailed as error:
                    outcomes["failed"] += 1
                    tqdm.write(f"failed: the {method} of {group}\n  {error}", file=sys.stderr)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("made", "made again", "up to date", "failed")) + ".")
    return int(outcomes["failed"] > 0)


def _earlier(root: Path, method: str) -> dict[str, RunFolder]:
    """By the name of each of its members, a folder that this method wrote."""
    found: dict[str, RunFolder] = {}
    for folder in find_runs(root):
        if folder.path.name.startswith(f"{method}_") and (combined := folder.read_description().combined):
            found |= dict.fromkeys((member.run for member in combined.members), folder)
    return found


def _update(
    root: Path, group: Group, method: str, earlier: dict[str, RunFolder], data_dir: str | None, bn_batches: int
) -> str:
    stamps = {member.run: member.stamp for member in map(member_of, group.runs)}
    old = next((earlier[name] for name in stamps if name in earlier), None)
    combined = old and old.done.exists() and old.read_description().combined
    if combined and combined.bn_batches in (None, bn_batches) and {m.run: m.stamp for m in combined.members} == stamps:
        return "up to date"
    folder, aside = old or RunFolder(root / f"{method}_{digest(stamps)[:16]}"), root / ".dbsharp" / method
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir()
    try:
        derive(group, method, RunFolder(aside), data_dir, default_device(), bn_batches)
        with folder.claim():
            _replace(folder, aside)
    finally:
        shutil.rmtree(aside)
    return "made again" if old else "made"


def _replace(folder: RunFolder, new: Path) -> None:
    """File by file, so that whatever a user put into the folder stays."""
    measured = [folder.rows_file(*kind) for kind in product(("sharpness", "bounds"), (False, True))]  # type: ignore[arg-type]
    for path in [folder.done, folder.predicted, *measured, *folder.path.glob("member[0-9]*.pkl")]:
        path.unlink(missing_ok=True)
    for path in sorted(new.iterdir(), key=lambda path: path.name != folder.description.name):
        path.replace(folder.path / path.name)
    folder.mark_done()
