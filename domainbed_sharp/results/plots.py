"""The name under which programs import `results.figures.plots`."""

from domainbed_sharp.results.figures.plots import *  # noqa: F403
