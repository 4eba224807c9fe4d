"""The name under which programs import `results.analysis.selection`."""

from domainbed_sharp.results.analysis.selection import *  # noqa: F403
