"""The metrics that tables and figures can show besides the measures and bounds, and how each is read."""

from dataclasses import dataclass

LOGGED = "logged_"
HIGHER, LOWER = 1, -1


@dataclass(frozen=True)
class Metric:
    title: str  # for a column or an axis
    better: int = LOWER  # or 0, where neither direction is better
    percent: bool = False
    meaning: str = ""


EXTRAS = {
    "worst_accuracy": Metric("Worst accuracy", HIGHER, True, "each trial's lowest accuracy among its targets"),
    "val_accuracy": Metric("Source accuracy", HIGHER, True, "the mean accuracy on the source out-splits"),
    "gap": Metric("Gap", LOWER, True, "the accuracy on the source out-splits minus that on the target"),
    "calibration_error": Metric(
        "Calibration error", LOWER, True, "the target's expected calibration error, in 15 bins"
    ),
    "train_time": Metric(
        "Training time (s)", LOWER, False, "the seconds of all a run's steps, without its evaluations"
    ),
    "agreement_r2": Metric("R² of agreement", HIGHER, False, "how well the line behind `agreement` fits"),
}
_KNOWN = EXTRAS | {
    "accuracy": Metric("Accuracy", HIGHER, True),
    "regret": Metric("Regret", LOWER, True),
    "relative_flatness": Metric("Sharpness"),
    "kappa": Metric("Sharpness κ"),
    "margin": Metric("Margin", HIGHER),
    "entropy": Metric("Entropy", 0),
    "top_class_share": Metric("Top class share", 0),
}
_BOUNDS = (
    "binomial",
    "robust_tight",
    "robust",
    "robust_sharpness",
    "worst_source",
    "disagreement",
    "zhao",
    "pac_bayes",
)
BOUND_NAMES = (*_BOUNDS, "rsc", "atc", "agreement")


def about(name: str) -> Metric:
    """Any other measure is taken for a sharpness, which is better where it is lower.

    >>> about("accuracy").better, about("hessian_trace").better, about("logged_penalty").better
    (1, -1, 0)
    """
    bare = name.removesuffix("_v1").removesuffix("_clean")
    if name.startswith(LOGGED):
        return Metric(name.removeprefix(LOGGED), 0, False, "the mean that was logged since the checkpoint before")
    if name in _KNOWN:
        return _KNOWN[name]
    return Metric(
        name, _KNOWN[bare].better if bare in _KNOWN else LOWER, bare in BOUND_NAMES or bare == "calibration_error"
    )
