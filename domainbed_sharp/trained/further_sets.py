"""Scoring a finished run on further labelled folders. Their rows have a file of their own, which no rule reads."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from domainbed_sharp.data import reader
from domainbed_sharp.data.environments import Environments, n_cores
from domainbed_sharp.data.features import FrozenFeatures
from domainbed_sharp.data.folders import Images
from domainbed_sharp.data.splits import Split
from domainbed_sharp.data.trees import Tree
from domainbed_sharp.errors import RunFailed, UserError, refuse, unknown, warn
from domainbed_sharp.hook.cases import measured
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.quantities import declared
from domainbed_sharp.host.catalogue import default_device
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.measures.measure import THOROUGH
from domainbed_sharp.state.weights import load_state
from domainbed_sharp.store import files
from domainbed_sharp.store.description import Description, TestSet
from domainbed_sharp.store.fingerprints import contents_fingerprint
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.store.warnings import WarningRecord
from domainbed_sharp.trained.measuring import check_against, selected_states
from domainbed_sharp.trained.run import TrainedRun, open_run
from domainbed_sharp.trained.seen import seen_among
from domainbed_sharp.trained.stored import alike


@dataclass(frozen=True)
class FurtherSet:
    name: str
    about: TestSet
    pictures: list[tuple[str, str]]  # each one's path and class

    @classmethod
    def of(cls, typed: str) -> "FurtherSet":
        name, _, folder = typed.partition("=")
        if not (folder and re.fullmatch(r"\w[\w-]*", name)):
            raise UserError(f"--test_set takes NAME=FOLDER, with a name of letters, digits, - and _, not {typed!r}.")
        if not (root := Path(folder).expanduser()).is_dir():
            raise UserError(f"The test set {name} must be a folder of class/picture, and {root} is not a folder.")
        tree = Tree(root, reader.EXTENSIONS)
        pictures = [(path, label) for label, home in tree.folders(root).items() for path in tree.pictures(home)]
        if not pictures or len(list(Tree(root, reader.EXTENSIONS).pictures(root))) > len(pictures):
            raise UserError(f"{root} must have pictures, and each of them in a folder that is named after its class.")
        tree.check_readable([path for path, _ in pictures])
        if tree.skipped:
            warn(
                f"{len(tree.skipped):,} of the files in {root} are left out as no pictures, such as {tree.skipped[0]}."
            )
        classes = tuple(dict.fromkeys(label for _, label in pictures))
        return cls(name, TestSet(str(root.resolve()), contents_fingerprint(pictures), classes, len(pictures)), pictures)

    def lacking(self, description: Description) -> list[str]:
        """The classes of this set that the run does not have."""
        known = _numbers(description.classes)
        return [name for name in self.about.classes if known and name not in known]

    def problems(self, description: Description, overwrite: bool) -> Iterator[str]:
        if self.name in ("train", "val", "target", *description.environments) or re.fullmatch(r"env\d+", self.name):
            yield f"The name {self.name} already stands for a split or a domain. Give the test set another."
        yield from (unknown(f"class in {self.name},", name, description.classes) for name in self.lacking(description))
        if (
            not overwrite
            and (then := description.test_sets.get(self.name, self.about)).fingerprint != self.about.fingerprint
        ):
            yield (
                f"Runs were scored on other pictures under the name {self.name}, from {then.folder}. Choose another "
                "name, or add --overwrite to replace those scores."
            )

    def is_in(self, folder: RunFolder, description: Description, settings: HookSettings) -> bool:
        """Whether the run has all its values on this set."""
        rows = [row for row in _rows(folder) if row.get("set") == self.name]
        requested = _measures(description, settings) & set(settings.measures)
        is_ensemble = description.combined and description.combined.method == "ensemble"
        wanted = {name for name in requested if "target" in MEASURES[name].splits and not is_ensemble}
        return self.name in description.test_sets and bool(rows) and all(wanted <= row.keys() for row in rows)

    def split(self, run: TrainedRun, device: str) -> Split:
        """Shuffled, and read through the caches that the whole sweep shares."""
        numbers, preprocessing = _numbers(run.classes), run.preprocessing
        images = Images(
            [(path, numbers[label]) for path, label in self.pictures], run.classes, False, preprocessing.read
        )
        images.transform = preprocessing.transform
        examples: Any = images
        if spec := run.hparams.get("frozen_features"):
            alone = Environments(None, (), {})
            alone.datasets, alone.input_shape = [images], run.dataset.original.input_shape
            alone.num_classes = run.n_classes
            examples = FrozenFeatures(alone, spec, device, run.description.network)[0]
        order = np.random.default_rng(0).permutation(len(images)).tolist()
        return Split(Subset(examples, order), n_cores(), replace(run.execution, fast=True))


def score(folder: RunFolder, sets: list[FurtherSet], data_dir: str | None, overwrite: bool, trusted: bool) -> None:
    """Score the last and the selected steps. Without `overwrite`, a stored value stays as it is."""
    trained = open_run(folder.path, data_dir=data_dir, device=(device := default_device()), trust_code=trusted)
    description, settings = trained.description, trained.description.hook or HookSettings()
    refuse((problem for each in sets for problem in each.problems(description, overwrite)), "Cannot score")
    cautions = [trained.preprocessing.assumed] if trained.preprocessing.assumed else []
    for each in sets:
        seen = seen_among(trained, [path for path, _ in each.pictures], each.about.folder)
        seen.refuse("a score on them")
        cautions += seen.cautions
    names = {len(trained.dataset) + index: each.name for index, each in enumerate(sets)}
    trained.batched_splits |= {(env, "in"): each.split(trained, device) for env, each in zip(names, sets, strict=True)}

    old = {
        (row.get("step"), row.get("set")): row
        for row in _rows(folder)
        if not (overwrite and row.get("set") in names.values())
    }
    failures: list[str] = []
    with trained.evaluating(settings, max(trained.records) + 1) as run:
        run.measures = {name: each for name, each in run.measures.items() if name in _measures(description, settings)}
        for step, state in selected_states(trained).items():
            if state:
                load_state(run.algorithm, state)
            evaluate = partial(trained.pass_over, evaluation := Evaluation(run), run, step)
            check_against(trained.records[step], run, evaluate, targets_only=True)
            for key in [(env, "out") for env in run.source_envs] + [(env, "in") for env in names]:
                evaluate(key)
            rows, _ = measured(run, evaluation.readouts, step, THOROUGH, failures, only=names)
            if failure := evaluation.failure or "; ".join(failures):
                raise RunFailed(failure)
            for row in rows:
                key, place = (row["env"], "in"), (step, names[row["env"]])
                new = {"step": step, "set": place[1], "accuracy": evaluation.accuracies[key]}
                new |= {name: value for name, value in row.items() if name not in ("env", "split", "role")}
                old[place] = new | {"classes": evaluation.readouts[key].class_totals()} | old.get(place, {})
    # A changed set's fingerprint goes first and the new one comes last, so that no kill leaves one beside other rows.
    now = {each.name: each.about for each in sets}
    kept = {
        name: then
        for name, then in description.test_sets.items()
        if now.get(name, then).fingerprint == then.fingerprint
    }
    folder.describe(test_sets=kept)
    files.write_bytes(folder.test_sets, files.encode_rows(old.values()))
    folder.describe(test_sets=kept | now)
    for caution in cautions:
        folder.keep_warning(
            WarningRecord("test_set", caution, "Say so where you report a score on a further test set.")
        )


def _rows(folder: RunFolder) -> list[files.Row]:
    known = folder.read_description().test_sets
    return (
        [row for row in files.read_rows(folder.test_sets, warn) if row.get("set") in known]
        if folder.test_sets.exists()
        else []
    )


def _measures(description: Description, settings: HookSettings) -> set[str]:
    """The measures that would be taken as the run's own values were."""
    return {name for name, now in declared(settings).items() if alike(description.quantities.get(name, now), now)}


def _numbers(classes: tuple[str, ...] | list[str]) -> dict[str, int]:
    return {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
