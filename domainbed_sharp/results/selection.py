"""The name under which programs import `results.analysis.selection`."""

from domainbed_sharp.results.analysis import selection
from domainbed_sharp.results.analysis.selection import *  # noqa: F403

# Programs go through these and expect a result of each, which `ood` has only with a validation domain.
RULES = {name: rule for name, rule in selection.RULES.items() if name != "ood"}
