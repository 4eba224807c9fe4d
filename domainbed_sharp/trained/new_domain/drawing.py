"""Drawing the sample to label. Labels that were typed stay with it only while its pictures are the same."""

import csv
import shlex
import zlib
from pathlib import Path

import numpy as np

from domainbed_sharp.errors import UserError
from domainbed_sharp.records.files import open_text
from domainbed_sharp.records.fingerprints import digest, weights_print, what_changed
from domainbed_sharp.records.schema import FORMAT
from domainbed_sharp.trained.new_domain.listing import Listing
from domainbed_sharp.trained.new_domain.pictures import Predictions
from domainbed_sharp.trained.new_domain.sample import (
    SHEET,
    Sample,
    as_sheet,
    read_sample,
    refuse_to_replace,
    shown_path,
    was_edited,
    write_sample,
)
from domainbed_sharp.trained.run import TrainedRun


class Drawing:
    def __init__(self, output: Path, listing: Listing, size: int | None, seed: int, delta: float) -> None:
        self.output, self._listing, self._size, self._seed, self._delta = output, listing, size, seed, delta
        self._names, self._contents = digest([seed, listing.names]), listing.whole_print()

    def labelled_sample(self) -> Sample | None:
        """The sample whose sheet someone has typed in, if there is one. Refuses if another is needed now."""
        old = read_sample(self.output)
        if not (old or self._size) or not was_edited(self.output / SHEET, old.sheet if old else None):
            return None
        if old and old.pictures and (change := what_changed(old.pictures, self._listing.prints(old.pictures))):
            raise self._refusal(f"the pictures are not those that it was drawn from: {change}")
        if not old or old.listing != self._names or self._size not in (None, old.asked):
            raise self._refusal("other pictures, --seed or --to_label need another sample")
        if old.folder not in (None, self._contents):
            raise self._refusal("pictures outside its sample have changed, so it is no sample of this folder")
        return old

    def write(self, found: Predictions, classes: list[str], run: TrainedRun, earlier_predictions: Path) -> str:
        """Returns what to do next."""
        output, old, labelled = self.output, read_sample(self.output), self.labelled_sample()
        if not (size := self._size or (old and old.asked)):
            return "For a guarantee that assumes nothing, add --to_label 75 and label those pictures."
        if self._listing.whole_print() != self._contents:
            raise UserError(f"The pictures in {self._listing.root} changed while they were read. Start again.")
        answers = dict(zip(map(shown_path, found.names[:size]), found.classes, strict=False))
        if labelled and labelled.answers.keys() != answers.keys():
            raise self._refusal("other pictures can be read now, which changes the sample")
        if labelled and not labelled.pictures and not _same_confidences(earlier_predictions, found):
            raise self._refusal(
                "release 0.2.0 drew its sample without a fingerprint of the pictures. Only their predictions can show "
                f"that these are the same, and they do not. If the model is another, first predict with {labelled.run}"
            )
        sheet = as_sheet([("path", "label"), *((path, "") for path in answers)])
        sample = Sample(
            format=FORMAT,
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
            pictures=self._listing.prints(answers),
            folder=self._contents,
            weights={str(run.weights_file.absolute()): weights_print(run.weights_file)},
        )
        write_sample(output, sample, None if labelled else sheet)
        command = shlex.join(["dbsharp", "certify", "--input_dir", str(output)])
        if labelled:
            return f"{output / SHEET} keeps its sample and its labels. For the certificate, run: {command}"
        return (
            f"{output / SHEET} lists {len(answers)} of the pictures, drawn at random. Type each one's class, as "
            f"classes.txt spells it, without looking at the predictions. Then run: {command}"
        )

    def _refusal(self, why: str) -> UserError:
        return refuse_to_replace(self.output / SHEET, why)


def _same_confidences(table: Path, found: Predictions) -> bool:
    """To within a hundredth of their range. Confidences that are all alike show nothing."""
    if not table.exists():
        return False
    with open_text(table) as file:
        then = {row["path"]: float(row["confidence"]) for row in csv.DictReader(file)}
    before = np.array([then.get(shown_path(name), np.nan) for name in found.names])
    return bool(np.ptp(before) > 1e-4 and np.abs(before - found.confidences).max() <= np.ptp(before) / 100)
