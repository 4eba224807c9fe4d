"""Model selection: one checkpoint for each dataset, algorithm, test environment and trial."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.store.limits import finished
from domainbed_sharp.store.quantities import CLASS_SCORES

GROUP = ["dataset", "algorithm", "test_env", "trial_seed"]
SELECTED = ("regret", "worst_accuracy")  # the columns that `select` adds
_READ = [*GROUP, "hparams_seed", "step", "last", "n_envs", "n_test_envs", "source_env", "other_env", "other_accuracy"]
_READ += ["members", "untrained", "accuracy", "target_out_accuracy", "val_accuracy", "val_stderr", "relative_flatness"]
_READ += ["n_targets", "ood_accuracy", "averaged", "cut"]
SCORES = ("accuracy", *CLASS_SCORES)  # by which a rule may select
BY, OFFICIAL = "select_by", "official_score"  # columns that name one for each row
_SPLITS = ("val", "target_out", "ood", "other")


def single(frame: pd.DataFrame) -> pd.DataFrame:
    """The runs that hold out one environment, or all but one. Only these are ever reported."""
    reported = (frame["n_test_envs"] == 1) | (frame["source_env"].notna() if "source_env" in frame else False)
    return frame if reported.all() else frame[reported]


def ends(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each run and target, also of a run that was cut before its last step."""
    return frame[frame["last"] | frame.get("cut", False)]


def trained(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows without ensembles and soups, which are neither draws nor independent of their members."""
    return frame[frame["members"] == 0] if "members" in frame and frame["members"].any() else frame


def searched(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows of `trained`, without the models that were not trained at all."""
    runs = trained(frame)
    return runs[~runs["untrained"]] if "untrained" in runs and runs["untrained"].any() else runs


def eligible(frame: pd.DataFrame) -> pd.DataFrame:
    """The checkpoints that compete. Of an averager that is only the final average, as in its authors' protocol."""
    return frame[frame["last"] | ~frame["averaged"]] if "averaged" in frame and frame["averaged"].any() else frame


def highest(frame: pd.DataFrame, score: str, group: list[str] = GROUP) -> pd.DataFrame:
    """As in DomainBed, a tie goes to the highest hparams_seed, and within it to the first step."""
    keys = frame[list(dict.fromkeys([*group, score, "hparams_seed", "step"]))]
    keys = keys[~(keys[score] < keys.groupby(group, sort=False)[score].transform("max"))]
    ranked = keys.sort_values([score, "hparams_seed", "step"], ascending=[False, False, True], kind="stable")
    return frame.loc[ranked.drop_duplicates(group).index.sort_values()]


def _best(runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """A choice among only the checkpoints that happen to be measured would be another rule."""
    if score not in runs:
        return runs.iloc[:0]
    if runs[score].isna().any():
        runs = runs[runs[score].notna().groupby([runs[key] for key in GROUP]).transform("all").astype(bool)]
    return highest(runs, score)


def _iid(frame: pd.DataFrame) -> pd.DataFrame:
    return _best(single(frame), "val_accuracy")


def _ood(frame: pd.DataFrame) -> pd.DataFrame:
    return _best(single(frame), "ood_accuracy")


def _oracle(frame: pd.DataFrame) -> pd.DataFrame:
    return _best(single(frame[frame["last"]]), "target_out_accuracy")


def _last(frame: pd.DataFrame) -> pd.DataFrame:
    """The trials in which the default draw survived a cut are no fair sample, so a cell has all or none."""
    runs = single(ends(frame[frame["hparams_seed"] == 0]))
    return runs[runs.groupby(GROUP[:3])["last"].transform("all").astype(bool)]


def _loo(frame: pd.DataFrame) -> pd.DataFrame:
    keys = [*GROUP, "hparams_seed", "step"]
    pairs = frame.drop(index=single(frame).index).query("n_test_envs == 2")
    if pairs.empty:
        return frame.iloc[:0]
    scores = []
    for (n_envs, _), part in pairs.groupby(["n_envs", "test_env"]):
        wide = part.pivot(index=keys, columns="other_env", values="other_accuracy").dropna()
        if wide.shape[1] == n_envs - 1:
            # Summed in DomainBed's order, so that rounding breaks ties as it does there.
            means = np.ascontiguousarray(wide.to_numpy()).sum(1) / (n_envs - 1)
            scores.append(pd.Series(means, wide.index, name="_loo"))
    if not scores:
        return frame.iloc[:0]
    scored = single(frame).join(pd.concat(scores), on=keys, how="inner")
    chosen = highest(scored, "_loo").drop(columns="_loo")
    # Of a model that was not trained there is nothing to choose.
    given = single(frame[frame["untrained"]]) if "untrained" in frame else frame.iloc[:0]
    return frame.loc[chosen.index.union(given.index)] if len(given) else chosen


def _flat(frame: pd.DataFrame) -> pd.DataFrame:
    if "relative_flatness" not in frame:
        return frame.iloc[:0]
    runs = single(frame)
    best = _iid(runs).set_index(GROUP)
    floor = runs[GROUP].join((best["val_accuracy"] - best["val_stderr"]).rename("floor"), on=GROUP)["floor"]
    near = runs[runs["val_accuracy"] >= floor]
    # A choice among only the checkpoints that happen to be measured would be another rule.
    measured = near["relative_flatness"].notna().groupby([near[key] for key in GROUP]).transform("all")
    near = near[measured.astype(bool)]
    return highest(near.assign(_flat=-near["relative_flatness"]), "_flat").drop(columns="_flat")


@dataclass(frozen=True)
class Rule:
    choose: Callable[[pd.DataFrame], pd.DataFrame]
    title: str  # DomainBed's own, for its three rules
    needs: str


_ALONE = "a finished run that holds out this environment alone"
RULES = {
    "iid": Rule(_iid, "training-domain validation set", _ALONE),
    "loo": Rule(
        _loo,
        "leave-one-domain-out cross-validation",
        "the runs that hold out each pair of environments, which --single_test_envs leaves out",
    ),
    "ood": Rule(_ood, "validation domains", "runs with --val_envs"),
    "oracle": Rule(_oracle, "test-domain validation set (oracle)", _ALONE),
    "last": Rule(_last, "default hyper-parameters, last step", f"{_ALONE}, with hparams_seed 0"),
    "flat": Rule(
        _flat,
        "flattest within one standard error of the best validation accuracy",
        "sharpness at every checkpoint, which `dbsharp train` records and `dbsharp measure` cannot",
    ),
}


def needs(runs: pd.DataFrame, rule: str) -> str:
    """What the rule lacks, where it chooses none of these runs."""
    runs = single(ends(runs))
    if rule == "oracle" and runs["target_out_accuracy"].isna().any():
        return "validation examples of the target, and these splits give the target only test examples"
    if rule == "last" and (runs["cut"] & (runs["hparams_seed"] == 0)).any():
        return "the default draw's last step in every trial, and the search cut that draw early"
    return RULES[rule].needs


def selecting_by(frame: pd.DataFrame, score: str | None) -> pd.DataFrame:
    if score is None:
        return frame
    if score not in SCORES:
        raise UserError(unknown("score to select by,", score, SCORES))
    if f"val_{score}" not in frame:
        mend = "It needs groups." if "val_macro_f1" in frame else "They were trained without this release's hook."
        raise UserError(f"These runs have no {score} to select by. {mend}")
    return frame.assign(**{BY: score})


def scores_under(frame: pd.DataFrame, rule: str) -> pd.Series | None:
    """What the rule compares in each row, or None if that is simply the accuracy."""
    return None if rule == "last" else frame.get(BY, frame.get(OFFICIAL) if rule == "ood" else None)


def _with_scores(narrow: pd.DataFrame, frame: pd.DataFrame, rule: str) -> pd.DataFrame:
    """Put each row's score in the place of the accuracies that the rules read. A diverged model has the lowest."""
    if (names := scores_under(frame, rule)) is None:
        return narrow
    for score in {*names.unique()} - {"accuracy"}:
        own = names == score
        for split in (split for split in _SPLITS if f"{split}_accuracy" in narrow):
            values = frame.reindex(columns=[f"{split}_{score}"]).iloc[:, 0].mask(frame["diverged"], -1.0)
            narrow = narrow.assign(**{f"{split}_accuracy": narrow[f"{split}_accuracy"].mask(own, values)})
        narrow = narrow[~own[narrow.index]] if rule == "flat" else narrow  # whose standard error is the accuracy's
    return narrow


def select(frame: pd.DataFrame, rule: str = "iid", *, select_by: str | None = None) -> pd.DataFrame:
    """The rows of `load_results` that `rule` chooses, with their `regret` and `worst_accuracy`.

    It compares checkpoints by `select_by`, or else by the accuracy, or under `ood` by a dataset's official score.
    A bound that reads the source out-splits pays for the draws among which those chose.
    Regret is the highest target accuracy of any checkpoint of the trial, minus the chosen one's. An ensemble or a
    soup has none.
    """
    if rule not in RULES:
        raise UserError(unknown("selection rule", rule, RULES))
    frame = selecting_by(frame if frame.index.is_unique else frame.reset_index(drop=True), select_by)
    narrow = frame[[name for name in _READ if name in frame]]  # the rules copy what they sort
    # Numbers are grouped many times faster than names.
    narrow = narrow.assign(**{name: pd.factorize(np.asarray(narrow[name], object))[0] for name in GROUP[:2]})
    chosen = RULES[rule].choose(eligible(_with_scores(narrow, frame, rule)))
    best = single(trained(narrow)).groupby(GROUP)["accuracy"].max().rename("best")
    regret = chosen[GROUP].join(best, on=GROUP)["best"] - chosen["accuracy"]
    found = frame.loc[chosen.index].copy().assign(regret=regret, worst_accuracy=_worst(chosen))
    return _paying(found, _draws(narrow, rule).loc[chosen.index]) if "counts" in frame else found


def _draws(frame: pd.DataFrame, rule: str) -> pd.Series:
    """For each row, the number of draws among which the source out-splits chose, under the rule or at the cut."""
    groups = single(frame).groupby(GROUP)
    by_source = rule in ("iid", "flat") or (groups["cut"].transform("any") & (rule != "last"))
    return groups["hparams_seed"].transform("nunique").pipe(lambda draws: 1 + (draws - 1) * by_source)


def _paying(chosen: pd.DataFrame, draws: pd.Series) -> pd.DataFrame:
    """A bound that reads the source out-splits shares its δ among the draws. `unpaid` names those that cannot."""
    chosen["unpaid"] = "[]"
    for index, text in chosen.loc[(draws > 1) & (chosen["counts"] != "{}"), "counts"].items():
        unpaid = []
        for name, counts in ((name, counts) for name, counts in json.loads(text).items() if name in chosen):
            value = float(chosen.at[index, name])
            if (paid := finished({"value": value, "counts": counts}, draws[index])) is None:
                unpaid.append(name)
            else:
                for column in (c for c in (name, f"{name}@target", f"{name}.concentration") if c in chosen):
                    chosen.at[index, column] += paid - value
        chosen.at[index, "unpaid"] = json.dumps(unpaid)
    return chosen


def _worst(chosen: pd.DataFrame) -> pd.Series:
    """The lowest accuracy of the row's trial, if that has every target."""
    about = chosen.reindex(columns=["n_envs", "n_targets", "source_env"])
    wanted = about["n_targets"].fillna(about["n_envs"]) - about["source_env"].notna()
    trials = chosen.groupby(["dataset", "algorithm", "trial_seed"])["accuracy"]
    return trials.transform("min").where(trials.transform("size") == wanted)
