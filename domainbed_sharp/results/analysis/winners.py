"""The hyper-parameters that a selection rule chose, and whether they lie at the edge of what was searched."""

from typing import Any

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis.selection import ends, needs, select, single, trained

EDGE = 0.1  # of the range, at each end
PREFIX = "hparam_"


def varied_hparams(frame: pd.DataFrame, by: str) -> list[str]:
    """The hyper-parameters that differ among the runs of one `by`."""
    runs = trained(ends(frame))
    counts = runs.groupby(["dataset", by])[[name for name in runs if name.startswith(PREFIX)]].nunique().max()
    return [name.removeprefix(PREFIX) for name, count in counts.items() if count > 1]


def edge(value: Any, tried: pd.Series) -> str:
    """ "low", "high" or nothing. Of two values each is an end, which says nothing; and nothing lies below a 0.

    >>> tried = pd.Series([1e-5, 1.2e-5, 1e-4, 5e-4, 1e-3])
    >>> [edge(value, tried) for value in tried]
    ['low', 'low', '', '', 'high']
    """
    if tried.nunique() < 3 or not pd.api.types.is_numeric_dtype(tried) or pd.isna(value) or value == 0 == tried.min():
        return ""
    low, high = tried[tried > 0].min() if tried.min() == 0 else tried.min(), tried.max()
    # DomainBed draws rates and weights on a logarithmic scale.
    scale = np.log if low > 0 and high > 5 * low else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    return "high" if place >= 1 - EDGE else "low" if place <= EDGE and tried.min() != 0 else ""


def winners(frame: pd.DataFrame, rule: str) -> list[dict[str, Any]]:
    """A record for each algorithm, target and trial. The points of a compared grid compete as its draws would."""
    runs = trained(frame)
    one_draw = runs.groupby(["dataset", "family"])["hparams_seed"].transform("nunique") == 1
    runs = runs.assign(
        algorithm=runs["family"].where(one_draw & (rule in ("iid", "ood", "oracle", "flat")), runs["algorithm"])
    )
    chosen, tried = select(runs, rule), single(ends(runs))
    if chosen.empty:
        raise UserError(f"`{rule}` chooses nothing here: it needs {needs(runs, rule)}.")
    records = []
    for (dataset, label), own in tried.groupby(["dataset", "algorithm"], sort=False):
        values = {name: own[PREFIX + name].infer_objects() for name in varied_hparams(own, "algorithm")}
        won = chosen[(chosen["dataset"] == dataset) & (chosen["algorithm"] == label)]
        for row in won.sort_values(["test_env", "trial_seed"]).to_dict("records"):
            edges = {name: side for name, column in values.items() if (side := edge(row[PREFIX + name], column))}
            records.append(
                {"dataset": dataset, "algorithm": label, "test_env": row["test_env_name"], "trial": row["trial_seed"]}
                | {name: row[name] for name in ("hparams_seed", "step", "val_accuracy", "accuracy", "run")}
                | {PREFIX + name: row[PREFIX + name] for name in values}
                | {"at_edge": edges}
            )
    return records
