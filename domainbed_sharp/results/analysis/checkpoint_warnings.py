"""The warnings that depend on which checkpoints an output shows."""

from collections.abc import Callable, Iterator

import pandas as pd

from domainbed_sharp.records.warnings import Place, WarningRecord
from domainbed_sharp.results.analysis.selection import single, trained


def selection_warnings(
    frame: pd.DataFrame, rules: list[str], selected: Callable[[str], pd.DataFrame]
) -> Iterator[WarningRecord]:
    """Those that depend on which checkpoints are shown."""
    for rule in rules if "near_chance" in frame and frame["near_chance"].any() else ():
        yield from near_chance(selected(rule))
    if set(rules) - {"last"}:
        yield from _unequal_draws(frame)


def about_checkpoints(kind: str, cause: str, mend: str, rows: pd.DataFrame) -> list[WarningRecord]:
    cells = rows.reindex(columns=["dataset", "algorithm", "test_env_name"]).astype(str).itertuples(index=False)
    places, runs = tuple(dict.fromkeys(Place(*cell) for cell in cells)), tuple(map(str, rows["run"].unique()))
    return [WarningRecord(kind, cause, mend, places, runs)] * bool(places)


def near_chance(checkpoints: pd.DataFrame) -> list[WarningRecord]:
    cause = "Some models are near chance on the source domains, and such a model is flat because it has learnt nothing."
    mend = "Draw no conclusion from their sharpness; look at their hyper-parameters."
    flagged = checkpoints[checkpoints["near_chance"]] if "near_chance" in checkpoints else checkpoints.iloc[:0]
    return about_checkpoints("near_chance", cause, mend, flagged)


def _unequal_draws(frame: pd.DataFrame) -> Iterator[WarningRecord]:
    runs = single(trained(frame[frame["last"]]))
    for dataset, own in runs[~runs["algorithm"].str.contains(r"[\[ ]seed=")].groupby("dataset", sort=False):
        draws = own.groupby("algorithm", sort=False)["hparams_seed"].nunique()
        if draws.nunique() > 1:
            cause = (
                f"On {dataset}, {draws.idxmax()} has {draws.max()} draws of hyper-parameters and {draws.idxmin()} "
                f"has {draws.min()}, which can bias their comparison."
            )
            cells = tuple(Place(str(dataset), label) for label in draws.index[draws < draws.max()])
            yield WarningRecord("unequal_draws", cause, "Give each the same --n_hparams.", cells)
