"""From run folders to tables, statistics and figures. Nothing here imports torch or needs DomainBed."""

from domainbed_sharp.results.comparison import compare
from domainbed_sharp.results.correlation import correlate
from domainbed_sharp.results.frame import load_results
from domainbed_sharp.results.selection import select

__all__ = ["compare", "correlate", "load_results", "select"]
