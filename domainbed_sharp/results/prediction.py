"""The name under which programs import `results.analysis.prediction`."""

from domainbed_sharp.results.analysis.prediction import *  # noqa: F403
