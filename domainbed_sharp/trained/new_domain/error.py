"""The bounds and estimates of a new domain's error that need none of its labels."""

from dataclasses import replace
from functools import partial

from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.hook.bound_rows import bound_row, bound_rows
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures.readout import Readout
from domainbed_sharp.progress import progress
from domainbed_sharp.store.files import Row
from domainbed_sharp.trained.new_domain.certificate import rounded_up
from domainbed_sharp.trained.run import TrainedRun

TRAINING_EXAMPLES = 6000  # of the sources together; their out-splits are evaluated whole


def error_rows(trained: TrainedRun, readout: Readout, delta: float, why_none: str | None) -> list[Row]:
    """Rows like those of bounds.jsonl, with null for `env` and `observed`.

    Like the folder, the sources are not augmented.
    """
    label_free = tuple(name for name, definition in BOUNDS.items() if definition.kind.reads != "target_labels")
    if why_none or trained.missing_data:
        reason = why_none or f"It needs the source data. {trained.missing_data}"
        missing = {name: BOUNDS[name].kind.missing(reason) for name in label_free}
        return [bound_row(bound, trained.step, None, name, "zero_one", None, delta) for name, bound in missing.items()]
    settings = HookSettings(delta=delta, bounds=label_free)
    with trained.evaluating(settings, max(trained.records, default=0) + 1) as run:
        sampling = replace(run.execution, eval_samples=TRAINING_EXAMPLES // len(run.source_envs))
        evaluation = Evaluation(replace(run, config=replace(run.config, execution=sampling)))
        evaluate = partial(trained.pass_over, evaluation, run, -1)  # a step before the last, so that it samples
        for key in progress([(e, s) for e in run.source_envs for s in ("in", "out")], desc="the sources", unit="split"):
            evaluate(key)
        new = len(run.dataset)
        readouts = evaluation.readouts | {(new, "in"): readout}
        rows = bound_rows(run, readouts, trained.step, len(trained.records), [], [new])
        return [row | {"env": None, "observed": None} for row in rows if row["loss"] == "zero_one"]


def error_sentences(rows: list[Row], is_known: bool) -> list[str]:
    """Where the folder's own labels show the error, no guess at it is printed."""
    by_name = {row["bound"]: row for row in rows}
    atc, bound, source = (by_name[name] for name in ("atc", "disagreement", "worst_source"))
    sentences, confidence = [], f"{100 * (1 - bound['delta']):g}% confidence"
    if atc["value"] is not None and not is_known:
        sentences.append(
            f"The error here is estimated at {atc['value']:.1%}, against {atc['terms']['source_loss']:.1%} on the "
            "sources. That is a guess from the model's confidence (`atc`), not a bound, and it is often too low."
        )
    if bound["value"] is not None:
        limit = (
            "could be anything" if bound["vacuous"] else f"is at most {rounded_up(bound['value'])} with {confidence}"
        )
        sentences.append(
            f"By `disagreement` the error {limit}. That bound assumes that a harmful shift shows in the model's "
            "features, so it cannot see classes that have changed their meaning."
        )
        sentences += [f"Its assumption is in doubt here. {bound['flag']}"] if "flag" in bound else []
    if source["value"] is not None:
        sentences.append(f"On the source domains the error is at most {rounded_up(source['value'])} (`worst_source`).")
    reasons = {row["reason"]: None for row in rows if row["value"] is None}
    for reason in reasons:
        names = [row["bound"] for row in rows if row.get("reason") == reason]
        sentences.append(f"It cannot give {', '.join(names)}. {reason}")
    return sentences
