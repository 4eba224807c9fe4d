"""The name under which programs import `results.figures.landscapes`."""

from domainbed_sharp.results.figures.landscapes import *  # noqa: F403
