"""Whether a model is flatter, and whether that matters, in plain sentences."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from domainbed_sharp.results.analysis.correlate import Correlated
from domainbed_sharp.results.analysis.correlation import MIN_DRAWS
from domainbed_sharp.results.reading.metrics import CALIBRATED, SHARPNESS, Address
from domainbed_sharp.results.tables.captions import joined
from domainbed_sharp.results.tables.document import number

_WORDS = {"lower": "flatter", "higher": "sharper"}


def flatter_sentences(pairs: pd.DataFrame) -> Iterator[str]:
    """From the comparisons of one dataset: who is flatter, and whether that survives the fitted temperature.

    They concern the first sharpness that was compared, and no row whose value is no evidence of flatness.
    """
    pairs = pairs[pairs["doubt"] == ""]
    for address in [each for each in map(Address.of, pairs["metric"].unique()) if each.name in CALIBRATED][:1]:
        metric, twin = str(address), str(address._replace(name=CALIBRATED[address.name]))
        for baseline, own in pairs.groupby("baseline", sort=False):
            verdicts = {(row.algorithm, row.metric): row.verdict for row in own.itertuples()}
            groups = defaultdict(list)
            for name in (name for name, each in verdicts if each == metric):
                after = verdicts.get((name, twin))
                groups[_WORDS.get(verdicts[name, metric], ""), after and _WORDS.get(after, "")].append(name)
            for (plain, calibrated), names in groups.items():
                if plain or calibrated is not None:
                    subject = f"{joined(names)} {'are' if names[1:] else 'is'}"
                    found = _flatter(subject, str(baseline), plain, calibrated, twin)
                    found = found if address.where else f"On the sources, {found}"
                    yield found if metric == SHARPNESS else f"{found} That is by `{metric}`."


def _flatter(subject: str, baseline: str, plain: str, calibrated: str | None, twin: str) -> str:
    if not plain:
        if calibrated:
            return f"{subject} clearly {calibrated} than {baseline} once confidence is calibrated, though not before."
        return f"{subject} not clearly flatter or sharper than {baseline}, with or without calibration."
    found = f"{subject} clearly {plain} than {baseline}"
    if calibrated is None:
        return f"{found}, which may only reflect confidence: compare {twin} too."
    if calibrated == plain:
        return f"{found}, and that survives calibration by a fitted temperature, so it is more than confidence."
    if calibrated:
        return f"{found}, but {calibrated} once both are calibrated, so confidence makes that difference."
    return f"{found}, but no longer clearly once both are calibrated, so it may only be a difference in confidence."


def added_text(row: Any) -> str:
    if math.isnan(row["value"]):
        return "-"
    return f"{row['value']:+.2f}" + ("" if math.isnan(row["low"]) else f" [{row['low']:+.2f}, {row['high']:+.2f}]")


def answer(found: Correlated, dataset: str) -> str:
    """About one measure that is fixed beforehand, so that trying many raises no false alarm."""
    own = found.added[found.added["dataset"] == dataset]
    rows = {row["metric"]: row for row in own[own["scope"] == "added"].to_dict("records")}
    usual = [name for name in found.flatness if name in rows]
    with_interval = [name for name in usual if not math.isnan(rows[name]["low"])]
    metric = next(iter([*with_interval, *usual, *rows]), None)
    what = f"flatness ({metric})" if usual else metric or "flatness"
    if metric is None or math.isnan((row := rows[metric])["low"]):
        return (
            f"On {dataset} the sweep is too small to tell whether {what} matters: that takes at least {MIN_DRAWS} "
            "runs of an algorithm on each target, such as three trials of three draws."
        )
    gains = own.loc[(own["scope"] == "gain") & (own["metric"] == metric), "value"]
    figures = f"partial correlation {added_text(row)}"
    figures += (
        f"; selecting by it too changes accuracy by {number(gains.mean(), True, True)} points" if len(gains) else ""
    )
    free, accuracy = "validation accuracy and entropy", found.against == "accuracy"
    if row["low"] <= 0 <= row["high"]:
        aim = "" if accuracy else f" in predicting {found.against}"
        return f"On {dataset}, {what} adds nothing that this sweep can detect to {free}{aim} ({figures})."
    better = ("flatter", "sharper") if usual else ("lower", "higher")
    how = f"the {better[row['value'] > 0]} one" if usual else f"the one with the {better[row['value'] > 0]} value"
    outcome = "do better" if accuracy else f"have the higher {found.against}"
    return f"On {dataset}, {what} matters: of two runs with the same {free}, {how} tends to {outcome} ({figures})."
