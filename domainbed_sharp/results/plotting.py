"""The name under which programs import `results.figures.plotting`."""

from domainbed_sharp.results.figures.plotting import *  # noqa: F403
