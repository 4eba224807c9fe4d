"""Bounds on a model's loss in a new domain, as plain functions of arrays."""

from domainbed_sharp.bounds.atc_estimate import atc
from domainbed_sharp.bounds.bound import Bound
from domainbed_sharp.bounds.certificates import binomial, robust_tight, worst_source
from domainbed_sharp.bounds.disagreement_bound import disagreement
from domainbed_sharp.bounds.pac_bayes_bound import pac_bayes
from domainbed_sharp.bounds.partitions import kmeans_cells, projection_cells
from domainbed_sharp.bounds.robustness import robust, robust_sharpness
from domainbed_sharp.bounds.rsc_bound import rsc
from domainbed_sharp.bounds.stratified_bound import stratified
from domainbed_sharp.bounds.zhao_bound import zhao

__all__ = [
    "Bound",
    "atc",
    "binomial",
    "disagreement",
    "kmeans_cells",
    "pac_bayes",
    "projection_cells",
    "robust",
    "robust_sharpness",
    "robust_tight",
    "rsc",
    "stratified",
    "worst_source",
    "zhao",
]
