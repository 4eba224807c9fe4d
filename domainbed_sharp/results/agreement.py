"""The name under which programs import `results.analysis.agreement`."""

from domainbed_sharp.results.analysis.agreement import *  # noqa: F403
