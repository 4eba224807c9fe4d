"""The name under which programs import `results.analysis.statistics`."""

from domainbed_sharp.results.analysis.statistics import *  # noqa: F403
