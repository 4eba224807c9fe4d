"""The sentences that say what the numbers of a table are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from domainbed_sharp.records.quantities import Quantity
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.grouping.comparability import text

_WHOSE = {"source": "the training data of the source domains, not the target", "target": "the target"}


def meanings(results: Results, metrics: Iterable[str], titled: bool = False) -> list[str]:
    """Of all but the accuracy. With `titled` they go by their titles, as in a table for a paper."""
    quantities = {name: results.quantity(name) for name in metrics if name != "accuracy"}
    return _sentences({each.title if titled and each.title else name: each for name, each in quantities.items()})


def _sentences(quantities: Mapping[str, Quantity]) -> list[str]:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, quantity in quantities.items():
        if quantity.split in _WHOSE:
            alike["describe", _WHOSE[quantity.split]].append(name)
    for name, quantity in quantities.items():
        if settings := [f"{key}={text(value)}" for key, value in quantity.settings.items() if value != []]:
            alike["use", ", ".join(settings)].append(name)
    return [f"{name} is {quantity.meaning}." for name, quantity in quantities.items() if quantity.meaning] + [
        f"{', '.join(names[:-1])} and {names[-1]} {verb} {what}." if len(names) > 1 else f"{names[0]} {verb}s {what}."
        for (verb, what), names in alike.items()
    ]
