"""Which rows give their runs to one ensemble or soup."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from domainbed_sharp.results.grouping.labels import NETWORK, LabelledRow


def pools(rows: Iterable[LabelledRow]) -> Iterator[tuple[str, list[LabelledRow]]]:
    """Each with its label. A row is a pool of its own, unless it is a point of a compared grid with one draw each."""
    families: dict[tuple, list[LabelledRow]] = defaultdict(list)
    for each in rows:
        if not each.row.runs[0].description.combined:
            network = [each.row.facts.get((name, "default")) for name in NETWORK]
            families[each.row.dataset, each.family, repr(network)].append(each)
    for family in families.values():
        if all(len({run.slot.hparams_seed for run in each.row.runs}) == 1 for each in family):
            yield family[0].family, family
        else:
            yield from ((each.label, [each]) for each in family)
