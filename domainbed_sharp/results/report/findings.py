"""What the statistics say, in plain sentences."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import pandas as pd

from domainbed_sharp.errors import UserError, counted
from domainbed_sharp.results.analysis.comparison import comparisons
from domainbed_sharp.results.analysis.correlate import Correlated
from domainbed_sharp.results.analysis.correlation import MIN_DRAWS
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.reading.metrics import MAIN_BOUND, SHARPNESS, TERMS
from domainbed_sharp.results.tables.correlate import tau_text
from domainbed_sharp.results.tables.document import number
from domainbed_sharp.results.tables.flatness import answer, flatter_sentences
from domainbed_sharp.results.tables.summary import Cell, Summary
from domainbed_sharp.store.warnings import WarningRecord, listed

# What a kind of warning means for a reader of the findings. The warning itself gives the cause and the mend.
_CONCERNS = {
    kind: concern
    for concern, kinds in {
        "Some runs are absent, so the cells had unequal choice": "failed unfinished missing damaged format members",
        "The algorithms differ in more than their method": "unequal_draws settings data hparams",
        "Not all runs were trained with the same code or device": "code device",
        "Some results are out of date": "outdated",
        "Some models have learnt next to nothing, which can make them look flat": "near_chance collapsed diverged",
        "SWAD averaged less than it should": "no_valley",
        "Half precision has blurred a step rule": "bf16_perturbation",
        "Some values are absent, noisy or not comparable": "not_measured bound_settings measure_settings few_samples",
    }.items()
    for kind in kinds.split()
}


_UNMEASURED = "These runs have none at the selected steps. Try `--selection last`, or add it with `dbsharp measure`."


class Answers:
    """The answers for one dataset. Their figures are its table's averages over the targets that every row has."""

    def __init__(self, summary: Summary, dataset: str, baseline: str, pairs: pd.DataFrame | None) -> None:
        self._summary, self._results, self._dataset, self._baseline = summary, summary.results, dataset, baseline
        self._pairs = None if pairs is None else pairs[pairs["dataset"] == dataset]
        labels = [label for own, label in summary.rows if own == dataset]
        self._targets = self._results.shared_targets(summary.rule, dataset, labels)
        outdated = [each for each in self._results.warnings if each.kind == "outdated"]
        combined = {each.label for each in self._results.rows if each.row.runs[0].method}
        stale = {label for label in combined if any(each.concerns(dataset, label) for each in outdated)}
        self._labels = [label for label in labels if label not in stale]
        self._accuracy = self._ranked("accuracy")

    def _cell(self, label: str, metric: str) -> Cell:
        return self._summary.over_targets(self._dataset, label, metric, self._targets)

    def _ranked(self, metric: str, sound: bool = False) -> dict[str, float]:
        """The rows' means, with the best first."""
        cells = {label: self._cell(label, metric) for label in self._labels if metric in self._summary.metrics}
        means = {
            k: c.mean for k, c in cells.items() if c.mean is not None and not (sound and (c.unsound or c.fixed_head))
        }
        return dict(sorted(means.items(), key=lambda item: -self._results.quantity(metric).sign * item[1]))

    def most_accurate(self) -> str:
        rule, ranked = self._summary.rule, list(self._accuracy)
        if not ranked:
            return f"Under `{rule}` the algorithms share no target, so none can be called the best."
        best, mean = ranked[0], self._accuracy[ranked[0]]
        figure = f"{number(mean, True)}% over {counted(len(self._targets), 'target')} under `{rule}` selection"
        if len(ranked) == 1:
            return f"{best} is the only algorithm. Its mean accuracy is {figure}."
        if len(level := [label for label in ranked if math.isclose(self._accuracy[label], mean)]) > 1:
            return f"{listed(level)} tie for the best mean accuracy, {figure}."
        pairs = self._pairs
        against = [] if pairs is None else pairs.query("algorithm == @best and metric == 'accuracy'").to_dict("records")
        if ranked[1] not in [row["baseline"] for row in against]:
            with suppress(UserError):  # they cannot be paired
                frame = self._results.checkpoints
                others = comparisons(frame[frame["dataset"] == self._dataset], ranked[1], rule, ["accuracy"])[0]
                against += others.query("algorithm == @best").to_dict("records")
        return " ".join([f"{best} is the best here, with a mean accuracy of {figure}.", *map(_lead, against)])

    def flattest(self) -> str:
        metric = next(iter(self._results.sharpnesses), SHARPNESS)
        if not (ranked := self._ranked(metric, sound=True)):
            return "Every row has models that learnt next to nothing." if self._ranked(metric) else _UNMEASURED
        (best, value), quantity = next(iter(ranked.items())), self._results.quantity(metric)
        where = "held-out source examples" if quantity.held_out else "the training examples"
        what = "sharpness" if metric == SHARPNESS else "relative flatness in the last layer"
        rival = self._baseline in ranked.keys() - {best}
        against = f", against {number(ranked[self._baseline])} for {self._baseline}" if rival else ""
        sentences = [f"{best} has the lowest {what} on {where}: {number(value)}{against}. Lower is flatter."]
        if others := [label for label in self._labels if label not in ranked]:
            sentences.append(f"That leaves out {listed(others)}, for lack of a sound value.")
        for label, value in list(self._ranked(f"{metric}@target", sound=True).items())[:1]:
            sentences.append(f"On the target the lowest is {label}'s, {number(value)}.")
        return " ".join([*sentences, *(() if self._pairs is None else flatter_sentences(self._pairs))])

    def bound(self) -> str:
        """The bound of the most accurate row that has one."""
        name = self._results.bound or MAIN_BOUND
        limits = self._ranked(name)
        if (label := next((label for label in self._accuracy if limits.get(label, 1) < 1), None)) is None:
            return "It is vacuous for every row." if limits else _UNMEASURED
        what = "estimate of" if "estimate" in self._cell(label, name).status else "bound on"
        limit, error = number(limits[label], True), number(1 - self._accuracy[label], True)
        found = f"The {what} {label}'s target error (`{name}`) averages {limit}%, where {error}% was observed."
        terms = {term: value for term in TERMS if (value := self._ranked(f"{name}.{term}").get(label)) is not None}
        if not terms:
            return found
        (largest, size), *others = sorted(terms.items(), key=lambda item: -item[1])
        rest = listed(f"{term.replace('_', ' ')} {number(value, True)}" for term, value in others)
        return (
            f"{found} Its largest term is the {largest.replace('_', ' ')}, with {number(size, True)} points: that is "
            f"{TERMS[largest]}. The others are {rest}."
        )


def _lead(row: dict) -> str:
    lead = f"Its lead over {row['baseline']} is {number(row['difference'], True, True)} points"
    if math.isnan(row["low"]):
        why = "There is one trial" if row["trials"] == 1 else "It is the same in every trial"
        return f"{lead}. {why}, so the noise cannot be estimated."
    lead += f" (95% interval {number(row['low'], True, True)} to {number(row['high'], True, True)})"
    if row["verdict"] in ("higher", "lower"):
        return f"{lead}. That is beyond noise, also after correcting for the number of comparisons."
    corrected = ", once the number of comparisons is allowed for" * int(row["low"] > 0)
    return f"{lead}. With {row['trials']} trials that is within noise{corrected}."


def predictors(found: Correlated, dataset: str) -> Iterator[str]:
    """Whether flatness predicts accuracy, and how the bound without labels did."""
    within = found.correlations.query("dataset == @dataset and scope == 'within'").set_index("metric")
    rows = [within.loc[name].to_dict() for name in found.flatness if name in within.index]
    yield _flatness(rows[0]) if rows else "There are too few runs to say whether flatness predicts accuracy."
    if rows and not math.isnan(rows[0]["low"]):
        yield answer(found, dataset)
    for row in found.coverage.query("dataset == @dataset and metric == 'disagreement'").itertuples():
        yield (
            f"Without target labels, `disagreement` was at or above the target error in {round(row.coverage * row.n)} "
            f"of {counted(row.n, 'run')}, with a mean slack of {number(row.slack, True)} points."
        )


def cautions(results: Results, dataset: str, selection: str, warnings: list[WarningRecord]) -> str:
    trials = results.selected(selection).query("dataset == @dataset")["trial_seed"].nunique()
    found = [f"There {'is only 1 trial' if trials == 1 else f'are only {trials} trials'}."] * (trials < 3)
    found += ["`oracle` chooses by the target's labels, so its accuracies are too high."] * (selection == "oracle")
    numbers: dict[str, list[str]] = defaultdict(list)
    for index, each in enumerate(warnings, start=1):
        if not each.cells or each.concerns(dataset, None):
            numbers[_CONCERNS.get(each.kind, "Some runs need a second look")].append(f"w{index}")
    found += [f"{concern} (see {', '.join(own)} below)." for concern, own in numbers.items()]
    return f"Be careful. {' '.join(found)}" if found else "These runs give no warning."


def _flatness(row: dict) -> str:
    figure = f"(τ = {tau_text(row)}, {row['n']} runs)"
    if math.isnan(row["low"]):
        return (
            f"There are too few runs to say whether flatness predicts accuracy {figure}. It takes {MIN_DRAWS} "
            "trials or draws of each algorithm on each test environment."
        )
    if row["low"] <= 0 <= row["high"]:
        return f"Within an algorithm, flatness shows no clear link to target accuracy {figure}."
    same_side = row["partial_high"] < 0 if row["tau"] < 0 else row["partial_low"] > 0
    return (
        f"Within an algorithm, flatter models are {'more' if row['tau'] < 0 else 'less'} accurate {figure}. "
        f"With source validation accuracy held fixed, {'the link remains' if same_side else 'no clear link remains'} "
        f"(τ = {tau_text(row, 'partial_')})."
    )
