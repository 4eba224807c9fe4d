"""`dbsharp predict`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from domainbed_sharp.bounds.bound import check_delta
from domainbed_sharp.bounds.stratified_bound import MAX_LABELS
from domainbed_sharp.errors import UserError, counted
from domainbed_sharp.hook.bound_rows import bound_row
from domainbed_sharp.host.catalogue import default_device
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.results.tables.formats import inert
from domainbed_sharp.store import files, locks
from domainbed_sharp.store.schema import FORMAT
from domainbed_sharp.store.warnings import listed
from domainbed_sharp.trained.new_domain import labelling, mistakes
from domainbed_sharp.trained.new_domain import sample as samples
from domainbed_sharp.trained.new_domain.drawing import Drawing, slack_sentence
from domainbed_sharp.trained.new_domain.error import error_rows, error_sentences
from domainbed_sharp.trained.new_domain.judge import Verdict, open_judge, verdict_of
from domainbed_sharp.trained.new_domain.listing import Listing
from domainbed_sharp.trained.new_domain.outputs import Outputs
from domainbed_sharp.trained.new_domain.pictures import Predictions, predict_pictures
from domainbed_sharp.trained.new_domain.sample import as_sheet, shown_path
from domainbed_sharp.trained.run import open_step
from domainbed_sharp.trained.seen import seen_among
from domainbed_sharp.trained.warnings import warnings_on

TABLE, SUMMARY = "predictions.csv", "error.json"
_IN_SUBJECTS = (
    "The run's pictures come in subjects. If these do too, they are no independent samples, and the limit for the "
    "domain is conditional. The limit for the folder holds all the same."
)


@dataclass(frozen=True)
class Request:
    run: Path
    images: Path
    output_dir: Path
    to_label: int | None
    step: str
    data_dir: str | None
    delta: float | None
    seed: int | None
    judge: str | None = None
    trust_code: bool = False

    def command(self) -> list[str]:
        flags = {
            "run": self.run,
            "images": self.images,
            "step": self.step,
            "data_dir": self.data_dir,
            "judge": self.judge,
        }
        given = {name: str(value) for name, value in flags.items() if value and (name, value) != ("step", "last")}
        return ["dbsharp", "predict", *(word for name, value in given.items() for word in (f"--{name}", value))]


def predict_folder(request: Request) -> list[str]:
    """Write the files, and return what there is to say of them."""
    output, old = request.output_dir, samples.read_sample(request.output_dir)
    # What is not asked for again stays as it was when the sample was drawn.
    delta = (old.delta if old else HookSettings.delta) if request.delta is None else request.delta
    seed = (old.seed if old else 0) if request.seed is None else request.seed
    check_delta(delta)
    listing = Listing.of(request.images)
    trained = open_step(request.run, request.step, request.data_dir, default_device(), request.trust_code)
    if request.data_dir and trained.missing_data:
        raise UserError(trained.missing_data)
    notes = list(filter(None, [trained.preprocessing.assumed]))
    named = trained.description.classes or not trained.missing_data
    classes = trained.classes if named else list(map(str, range(trained.n_classes)))
    if not named:
        notes.append("The classes' names went with the source data, so they are numbered in the order of its folders.")
    if request.judge and max(request.to_label or 0, old.asked if old else 0) > MAX_LABELS:
        raise UserError(f"With a judge, --to_label may be {MAX_LABELS:,} at most. So many labels need no judge.")
    judge = open_judge(request.judge, classes, request.trust_code) if request.judge else None
    with locks.holding(output / ".predict.lock"):
        outputs, sampling = Outputs(output), bool(request.to_label or old)
        drawing = Drawing(outputs, listing, request.to_label, seed, delta, request.command())
        written = [TABLE, SUMMARY, *([samples.CLASSES, labelling.PAGE] if sampling else [])]
        written += [mistakes.PAGE] if {*map(mistakes.class_folder, listing.names)} & {*classes} else []
        outputs.check_replaceable(*written)
        drawing.labelled_sample()
        seen = seen_among(trained, listing.paths, listing.root)
        if seen.misread:
            raise UserError(seen.misread)
        if sampling:
            seen.refuse("a certificate from a sample of them")
        cautions = list(seen.cautions)
        found = predict_pictures(trained, listing, seed)
        rows = error_rows(trained, found.readout, delta, "The pictures are not new to it." if seen.is_leak else None)
        paths = [listing.root / name for name in found.names] if judge else []
        verdict = verdict_of(judge, trained, paths, found.classes) if judge else None
        outputs.check_replaceable(*written)  # again, since someone may have typed meanwhile
        dependent = [_IN_SUBJECTS] if trained.description.protocol.subjects else []
        sample = drawing.write(found, classes, trained, output / TABLE, verdict, cautions + dependent)
        model = f"{trained.name} at step {trained.step}"
        scores, scored = mistakes.score_folder(found, classes if named else [], listing.root, outputs, model, cautions)
        sentences = [
            _counts(found, classes, model),
            *_left_out(listing, found),
            *notes,
            *cautions,
            *scored,
            *error_sentences(rows, is_known=bool(scores)),
        ]
        estimate = next(row["value"] for row in rows if row["bound"] == "atc")
        if verdict:
            rows.append(bound_row(verdict.bound, trained.step, None, "judge", "zero_one", None, delta))
            sentences += verdict.sentences()
            estimate = verdict.disagree.mean() if estimate is None or not verdict.doubt else estimate
        if verdict and sample and not sample.strata:
            sentences.append("The sample that has labels was drawn without a judge, and stays as it is.")
        sentences += [f"Warning: {each}" for each in warnings_on([trained])]
        sentences += [slack_sentence(sample, verdict, estimate)] if sample else []
        sentences += [] if seen.is_leak or (scores and not sample) else [drawing.next_step(sample)]
        summary = {
            "format": FORMAT,
            "run": str(request.run),
            "step": trained.step,
            "images": str(request.images),
            "n": len(found.names),
            "classes": classes,
            "summary": sentences,
            "bounds": rows,
            "scores": scores,
            "unreadable": [{"path": shown_path(name), "reason": why} for name, why in sorted(found.unreadable.items())],
            "skipped": list(map(shown_path, listing.skipped)),
        }
        outputs.write(SUMMARY, files.encode_json(summary))
        outputs.write(TABLE, _table(found, classes, verdict))
    return [*sentences, f"Wrote {output / TABLE} and {SUMMARY}."]


def _table(found: Predictions, classes: list[str], verdict: Verdict | None) -> bytes:
    columns = {
        "path": list(map(shown_path, found.names)),
        "class": [inert(classes[label]) for label in found.classes],
        "confidence": [f"{value:.6f}" for value in found.confidences],
    }
    columns |= {"judge": [inert(classes[label]) for label in verdict.classes]} if verdict else {}
    lines = sorted(zip(found.names, *columns.values(), strict=True))
    return as_sheet([tuple(columns), *(line[1:] for line in lines)])


def _counts(found: Predictions, classes: list[str], model: str) -> str:
    shares = (f"{classes[label]} ({n / len(found.classes):.0%})" for label, n in Counter(found.classes).most_common())
    return f"{model} classified {counted(len(found.classes), 'picture')} as {listed(shares)}."


def _left_out(listing: Listing, found: Predictions) -> list[str]:
    kinds = {"could not be read": sorted(found.unreadable), "have no extension of a picture": listing.skipped}
    return [
        f"Files that {why} are left out ({len(names)}, all in {SUMMARY}): {listed(map(shown_path, names))}."
        for why, names in kinds.items()
        if names
    ]
