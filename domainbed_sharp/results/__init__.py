"""From run folders to tables, statistics and figures. Nothing here imports torch or needs DomainBed."""

from domainbed_sharp.results.analysis.comparison import compare
from domainbed_sharp.results.analysis.correlation import correlate
from domainbed_sharp.results.analysis.frame import load_results
from domainbed_sharp.results.analysis.selection import select

__all__ = ["compare", "correlate", "load_results", "select"]
