"""Drawing the sample to label. Labels that were typed stay with it only while its pictures are the same."""

import csv
import os
import shlex
import zlib
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_sharp.bounds.sampling import allocation, expected_slack
from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.python_modules import PythonModule
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.store.files import open_text, write_json
from domainbed_sharp.store.fingerprints import digest, weights_fingerprint, what_changed
from domainbed_sharp.store.schema import FORMAT, SECOND_FORMAT
from domainbed_sharp.trained.new_domain.judge import Verdict
from domainbed_sharp.trained.new_domain.labelling import MAX_PICTURES, PAGE, write_labelling_page
from domainbed_sharp.trained.new_domain.listing import Listing
from domainbed_sharp.trained.new_domain.outputs import Outputs
from domainbed_sharp.trained.new_domain.pictures import Predictions
from domainbed_sharp.trained.new_domain.sample import (
    CLASSES,
    RECORD,
    SHEET,
    SampleRecord,
    as_sheet,
    read_sample,
    shown_path,
)
from domainbed_sharp.trained.run import TrainedRun


class Drawing:
    """`command` is the `predict` that asks for it, without the flags of the sample."""

    def __init__(
        self, outputs: Outputs, listing: Listing, size: int | None, seed: int, delta: float, command: list[str]
    ) -> None:
        self._outputs, self._listing, self._size, self._seed, self._delta = outputs, listing, size, seed, delta
        self._names, self._contents, self._command = digest([seed, listing.names]), listing.whole_fingerprint(), command

    def labelled_sample(self) -> SampleRecord | None:
        """The sample whose sheet someone has typed in, if there is one. Refuses if another is needed now."""
        old = read_sample(self._outputs.path)
        if not (old or self._size) or not self._outputs.is_foreign(SHEET):
            return None
        if not old:
            raise self._refusal("`predict` did not write it")
        if old.pictures and (change := what_changed(old.pictures, self._listing.fingerprints(old.pictures))):
            raise self._refusal(f"the pictures are not those that it was drawn from: {change}")
        if old.listing != digest([old.seed, self._listing.names]) or old.folder not in (None, self._contents):
            raise self._refusal("pictures outside its sample have changed, so it is no sample of this folder")
        if self._seed != old.seed or self._size not in (None, old.asked):
            raise self._second_look(old)
        return old

    def _second_look(self, old: SampleRecord) -> UserError:
        output, share = self._outputs.path, old.delta / 2
        folder = next(path for n in count(2) if not os.path.lexists(path := f"{os.path.abspath(output)}_{n}"))
        flags = f"--to_label {self._size or old.asked} --seed {self._seed} --delta {share:g}".split()
        reuse = " It draws the labelled pictures again, so copy their labels." if self._seed == old.seed else ""
        return UserError(
            f"{output / SHEET} holds labels that someone has typed, and another sample is a second look, which needs "
            f"its own share of δ. The first has spent {old.delta:g}, so with {share:g} more, whichever limit you "
            f"report holds with {100 * (1 - old.delta - share):g}% confidence.{reuse} Run: "
            + shlex.join([*self._command, "--output_dir", folder, *flags])
        )

    def write(
        self,
        found: Predictions,
        classes: list[str],
        run: TrainedRun,
        earlier_predictions: Path,
        verdict: Verdict | None,
        cautions: list[str],
    ) -> SampleRecord | None:
        outputs, old, labelled = self._outputs, read_sample(self._outputs.path), self.labelled_sample()
        if not (size := self._size or (old and old.asked)):
            return None
        if self._listing.whole_fingerprint() != self._contents:
            raise UserError(f"The pictures in {self._listing.root} changed while they were read. Start again.")
        every = dict(zip(map(shown_path, found.names), found.classes, strict=True))
        same = old and (old.listing, old.folder, old.asked) == (self._names, self._contents, size)
        paths, strata, sizes = list(every)[:size], None, None
        if old and old.strata and (labelled or (same and not verdict)):
            # The strata stay with the sample, and the limit holds for any model.
            paths, strata, sizes = [path for path in old.answers if path in every], old.strata, old.sizes
            if paths != list(old.answers) or len(every) != old.population:
                raise self._refusal("other pictures can be read now, which changes its strata")
        elif verdict and not labelled:
            strata, sizes = _stratified(list(every), verdict, size, self._seed)
            paths = list(strata)
        answers = {path: every[path] for path in paths}
        if labelled and labelled.answers.keys() != answers.keys():
            raise self._refusal("other pictures can be read now, which changes the sample")
        if labelled and not labelled.pictures and not _same_confidences(earlier_predictions, found):
            raise self._refusal(
                "release 0.2.0 drew its sample without a fingerprint of the pictures. Only their predictions can show "
                f"that these are the same, and they do not. If the model is another, first predict with {labelled.run}"
            )
        sheet = as_sheet([("path", "label"), *((path, "") for path in answers)])
        sample = SampleRecord(
            format=SECOND_FORMAT if strata else FORMAT,
            run=str(run.folder.path),
            images=str(self._listing.root.absolute()),
            listing=self._names,
            population=len(found.names),
            asked=size,
            delta=self._delta,
            classes=tuple(classes),
            answers=answers,
            sheet=zlib.crc32(sheet),
            seed=self._seed,
            pictures=self._listing.fingerprints(answers),
            folder=self._contents,
            weights={str(path.absolute()): weights_fingerprint(path) for path in _model_files(run)},
            strata=strata,
            sizes=sizes,
            cautions=tuple(cautions),
        )
        write_json(outputs.path / RECORD, sample)
        outputs.write(CLASSES, "".join(f"{name}\n" for name in classes).encode(errors="replace"))
        if not labelled:
            outputs.write(SHEET, sheet)
        write_labelling_page(outputs, sample, self._listing)
        return sample

    def next_step(self, sample: SampleRecord | None) -> str:
        if sample is None:
            return "For a guarantee that assumes nothing, add --to_label 75 and label those pictures."
        output = self._outputs.path
        sheet, command = output / SHEET, shlex.join(["dbsharp", "certify", "--input_dir", str(output)])
        if self._outputs.is_foreign(SHEET):
            return f"{sheet} keeps its sample and its labels. For the certificate, run: {command}"
        page = f" or on the page {PAGE} beside it," if len(sample.answers) <= MAX_PICTURES else ""
        return (
            f"{sheet} lists {len(sample.answers)} of the pictures, drawn at random. Give each one's class there, as "
            f"classes.txt spells it,{page} without looking at the predictions. Then run: {command}"
        )

    def _refusal(self, why: str) -> UserError:
        return UserError(
            f"{self._outputs.path / SHEET} may hold labels that someone has typed, and {why}. Move it, or choose "
            "another --output_dir."
        )


def _model_files(run: TrainedRun) -> list[Path]:
    source = source_of(run.catalogue.our_hparams(run.hparams, run.config.algorithm).get("backbone"))
    place = source.file() if isinstance(source, PythonModule) else None
    return [run.weights_file, *(place[1:] if place else ())]


def _stratified(paths: list[str], verdict: Verdict, size: int, seed: int) -> tuple[dict[str, Any], tuple[int, int]]:
    """`paths` are in a random order. The sample is shuffled again, or its end would be all of one stratum."""
    members = [np.flatnonzero(verdict.disagree == kind) for kind in (False, True)]
    sizes = len(members[0]), len(members[1])
    counts = allocation(size, *sizes, trusted=not verdict.doubt)
    rows = np.concatenate([own[:count] for own, count in zip(members, counts, strict=True)])
    return {paths[row]: int(verdict.disagree[row]) for row in np.random.default_rng([seed, 1]).permutation(rows)}, sizes


def slack_sentence(sample: SampleRecord, verdict: Verdict | None, estimate: float | None) -> str:
    """What the labels will buy, by the best guess at the error that there is."""
    n, guess = len(sample.answers), 0.5 if estimate is None else estimate
    labelled = [list(sample.strata.values()).count(kind) for kind in (0, 1)] if sample.strata else [n]
    sizes = sample.sizes or [sample.population]
    plain = expected_slack(labelled, sizes, [min(max(guess, 0), 1)] * len(sizes), sample.delta)
    start = f"With {n} labels, expect the folder's limit to lie"
    if not (sample.strata and verdict and int(verdict.disagree.sum()) == sizes[1]):
        return f"{start} {'at most ' if estimate is None else ''}about {100 * plain:.1f} points above its true error."
    hoped = expected_slack(labelled, sizes, verdict.rates or (0, 1), sample.delta)
    how = "as good here as on the sources" if verdict.rates else "always right"
    return (
        f"{start} about {100 * hoped:.1f} points above its true error if the judge is {how}, and {100 * plain:.1f} if "
        "it is useless."
    )


def _same_confidences(table: Path, found: Predictions) -> bool:
    """Whether they agree within a hundredth of their range. Confidences that are all alike show nothing."""
    if not table.exists():
        return False
    with open_text(table) as file:
        then = {row["path"]: float(row["confidence"]) for row in csv.DictReader(file)}
    before = np.array([then.get(shown_path(name), np.nan) for name in found.names])
    return bool(np.ptp(before) > 1e-4 and np.abs(before - found.confidences).max() <= np.ptp(before) / 100)
