"""Every bound that the hook computes, by name."""

from domainbed_sharp.bounds import (
    atc_estimate,
    certificates,
    disagreement_bound,
    pac_bayes_bound,
    robustness,
    rsc_bound,
    zhao_bound,
)
from domainbed_sharp.bounds.definition import Definition
from domainbed_sharp.registry import Registry

BOUNDS: Registry[Definition] = Registry(
    "bound",
    "bounds",
    Definition,
    {
        "binomial": certificates.binomial_of_run,
        "robust_tight": certificates.robust_tight_of_run,
        "robust": robustness.robust_of_run,
        "robust_sharpness": robustness.robust_sharpness_of_run,
        "worst_source": certificates.worst_source_of_run,
        "disagreement": disagreement_bound.of_run,
        "atc": atc_estimate.of_run,
        "zhao": zhao_bound.of_run,
        "pac_bayes": pac_bayes_bound.of_run,
        "rsc": rsc_bound.of_run,
    },
)
