"""Readouts of a model on data, and the sharpness measured from them."""

from domainbed_sharp.measures import adaptive, calibration, free, hessian, traces
from domainbed_sharp.measures.measure import Measure
from domainbed_sharp.registry import Registry
from domainbed_sharp.store.quantities import Quantity

__all__ = ["Measure", "Quantity"]

MEASURES: Registry[type[Measure]] = Registry(
    "measure",
    "measures",
    Measure,
    {
        "adaptive_trace": traces.AdaptiveTrace,
        "fisher_trace": traces.FisherTrace,
        "relative_flatness": free.RelativeFlatness,
        "kappa": free.Kappa,
        "loss": free.Loss,
        "entropy": free.Entropy,
        "margin": free.Margin,
        "top_class_share": free.TopClassShare,
        "calibration_error": free.CalibrationError,
        **free.SCORES,
        "calibrated_trace": traces.CalibratedTrace,
        "calibrated_flatness": calibration.CalibratedFlatness,
        "temperature": calibration.Temperature,
        "hessian_trace": hessian.HessianTrace,
        "hessian_top_eigenvalue": hessian.HessianTopEigenvalue,
        "adaptive_worst": adaptive.WorstSharpness,
        "adaptive_average": adaptive.AverageSharpness,
        "normalised_worst": adaptive.NormalisedWorstSharpness,
        "normalised_average": adaptive.NormalisedAverageSharpness,
    },
)


def measures_of(requested: tuple[str, ...]) -> dict[str, Measure]:
    """The measures that a run takes, apart from any whose plugin is not installed."""
    return {name: cls() for name, cls in MEASURES.items() if cls.when != "request" or name in requested}
